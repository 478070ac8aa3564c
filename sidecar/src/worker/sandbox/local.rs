//! Running a job as a process of the worker's own user, confined if it is an agent's.

use std::{collections::BTreeMap, ffi::OsString};

use futures_util::{FutureExt, future::BoxFuture};

use super::{Confinement, ENVIRONMENT, Environments, Exit, Run, Sandbox, TMP, confine, words};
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

pub struct Local(pub Confinement);

impl Sandbox for Local {
    fn run<'a>(&'a self, run: &'a Run<'_>) -> BoxFuture<'a, anyhow::Result<Exit>> {
        async move {
            run.link_mounts(|_, mount| mount.path.clone())?;
            let environments = Environments {
                cache: self.0.caches.join(run.sender_key()).display().to_string(),
                own: run.folder.join(ENVIRONMENT).display().to_string(),
            };
            let mut command = run.command(&environments, !run.is_confined());
            let mut env: BTreeMap<OsString, OsString> = run.settings.inherited.iter().cloned().collect();
            if run.is_confined() {
                // Otherwise the script has to start a process for it.
                [ENVIRONMENT, TMP].into_iter().try_for_each(|name| std::fs::create_dir_all(run.folder.join(name)))?;
                command.splice(..0, self.0.for_run(run));
                env.insert(confine::VARIABLES.into(), confine::exports(run).into());
            } else {
                env.extend(run.env.iter().map(|(name, value)| (name.into(), value.into())));
                env.extend(run.secrets().map(|(name, value)| (name.into(), value.into())));
                env.insert("REACH_OUTPUT_DIR".into(), run.folder.join(OUTPUT).into());
            }
            let plan = Plan {
                command: words(command),
                env: env.into_iter().collect(),
                folder: Some(run.folder.join(WORK).into()),
                keeps_locks_to_itself: run.is_confined(),
                ..Default::default()
            };
            run.supervise(plan).await
        }
        .boxed()
    }
}
