//! Files come back as a job wrote them.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::support::*;

#[tokio::test]
async fn modes_times_links_and_empty_folders_come_back() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let job = lab
        .submit_job(script(
            "mkdir -p runs/step-9 empty; echo 9 >runs/step-9/weights; ln -s step-9 runs/latest
             ln -s \"$PWD/runs/step-9/weights\" \"$REACH_OUTPUT_DIR/best\"; ln -s /etc outside
             echo 'echo hi' >run.sh; chmod 755 run.sh; (umask 077; echo key >secret); touch -t 200109090146 run.sh",
        ))
        .await;
    lab.succeeded(&job).await;

    for _ in 0..2 {
        lab.mesh.reach(&["job", "get", &job, "--to", "all"]).await.ok();
    }
    let saved = |path: &str| lab.mesh.path("all").join(path);
    let (script, secret) = (saved("run.sh").metadata().unwrap(), saved("secret").metadata().unwrap());
    assert_eq!((script.mode() & 0o700, secret.mode() & 0o777), (0o700, 0o600));
    assert!((script.mtime() - 1_000_000_000).abs() < 86_400);
    assert_eq!(fs::read_link(saved("runs/latest")).unwrap(), Path::new("step-9"));
    assert_eq!(fs::read_link(saved("best")).unwrap(), Path::new("runs/step-9/weights"));
    assert!(saved("empty").is_dir() && saved("outside").symlink_metadata().is_err());

    lab.mesh.reach(&["job", "get", &job, "best", "--to", "one"]).await.ok();
    assert_eq!((lab.read("one/best"), lab.mesh.path("one/best").is_symlink()), ("9".into(), false));
}

#[tokio::test]
async fn a_sweeps_values_keep_the_commas_within_their_brackets() {
    let lab = Lab::start().await;
    let submit = async |values| lab.mesh.reach(&["job", "submit", "--json", "--sweep", values, "--", "true"]).await;
    let jobs = submit("L=[64,64],[128,128]").await.json()["jobs"].take();
    let values: Vec<_> = jobs.as_array().unwrap().iter().map(|job| &job["variables"]["L"]).collect();
    assert_eq!(values, ["[64,64]", "[128,128]"]);
    assert_mentions(&submit("L=[64,64").await.failure(), "--sweep L");
}
