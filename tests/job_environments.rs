//! A job runs the packages that it asked for, whatever earlier jobs did.

use crate::support::*;

const SHOW: &str = "python -c 'import greeting; print(greeting.WORDS)'";

#[tokio::test]
async fn what_a_job_installs_or_edits_does_not_reach_the_next() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let job = job_with_requirement(&lab).await;
    let running = |command: String| lab.run_job(with(job.clone(), json!({"command": command})));

    let upgrade = "python -m zipfile -e *.whl new && cd new && echo \"WORDS = 'changed'\" >greeting.py \
        && python -m zipfile -c greeting-1.0-py3-none-any.whl greeting.py greeting-1.0.dist-info \
        && pip install -q --force-reinstall *.whl && cd ..";
    assert!(running(format!("{upgrade} && {SHOW}")).await.ends_with("changed\n"));
    assert_eq!(running(SHOW.into()).await, "hello from a wheel\n");

    running("echo \"WORDS = 'edited'\" >$(python -c 'import greeting; print(greeting.__file__)')".into()).await;
    assert!(running(SHOW.into()).await.ends_with("hello from a wheel\n"));
}

/// It builds a package with no help from an index.
const BACKEND: &str = r#"
import zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name = "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.write("greeting.py")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    return name
"#;

#[tokio::test]
async fn a_requirement_on_a_branch_follows_it_and_is_cached_by_commit() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    lab.mesh.write("lib/backend.py", BACKEND);
    lab.mesh.write(
        "lib/pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
    );
    let job = json!({"command": SHOW, "requirements": [format!("git+file://{}@main", lab.mesh.path("lib").display())]});

    for words in ["first", "second"] {
        lab.mesh.write("lib/greeting.py", format!("WORDS = '{words}'\n"));
        let commit =
            "git init -q -b main && git add . && git -c user.name=test -c user.email=test@localhost commit -qm next";
        let mut git = std::process::Command::new("sh");
        assert!(git.args(["-c", commit]).current_dir(lab.mesh.path("lib")).status().unwrap().success());
        assert!(lab.run_job(job.clone()).await.ends_with(&format!("{words}\n")));
    }
    assert_eq!(lab.run_job(job).await, "second\n");
}
