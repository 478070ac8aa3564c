//! Running a job as a process of the worker's own user.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use futures_util::{FutureExt, future::BoxFuture};

use super::{ENVIRONMENT, Environments, Exit, Run, Sandbox, words};
use crate::{
    host::Plan,
    worker::outputs::{OUTPUT, WORK},
};

/// All that a job gets of the worker's environment, unless `--pass-env` names more.
pub const INHERITED: [&str; 13] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "TZ",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "CUDA_HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

pub struct Local {
    /// For environments with requirements.
    pub cache: PathBuf,
}

impl Sandbox for Local {
    fn run<'a>(&'a self, run: &'a Run<'_>) -> BoxFuture<'a, anyhow::Result<Exit>> {
        async move {
            run.link_mounts(|_, mount| mount.path.clone())?;
            let mut env: BTreeMap<OsString, OsString> = run.settings.inherited.iter().cloned().collect();
            env.extend(run.env.iter().map(|(name, value)| (name.into(), value.into())));
            env.extend(run.secrets().map(|(name, value)| (name.into(), value.into())));
            env.insert("REACH_OUTPUT_DIR".into(), run.folder.join(OUTPUT).into());
            let environments = Environments {
                cache: self.cache.join(run.sender_key()).display().to_string(),
                own: run.folder.join(ENVIRONMENT).display().to_string(),
            };
            let (command, folder) = (words(run.command(&environments, true)), Some(run.folder.join(WORK).into()));
            run.supervise(Plan { command, env: env.into_iter().collect(), folder, ..Default::default() }).await
        }
        .boxed()
    }
}
