import io
import os
import subprocess
import tarfile

import pytest
from reach_client import BusyError, Client, InvalidError
from reach_client._bundle import pack
from support import unique, until

ONE_CARD = """\
#!/bin/sh
if [ "$1" = -L ]; then echo 'GPU 0: Test Card (UUID: GPU-7e57)'; else echo '0, GPU-7e57, 16000, 16000, Test Card'; fi
"""


@pytest.fixture(scope="module", autouse=True)
def worker(mesh):
    mesh.write("nvidia-smi", ONE_CARD).chmod(0o755)
    flags = ["--gpus", "all", "--gpu-lock-dir", mesh.folder, "--kill-after", "1"]
    mesh.reach("worker", *flags, PATH=f"{mesh.folder}:{os.environ['PATH']}")
    with Client(mesh.url, mesh.operator) as client:
        until(lambda: client.workers())


def fill(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def test_a_job_is_followed_while_it_runs_and_leaves_artifacts(client, tmp_path):
    script = 'echo started; until [ -e "$GO" ]; do sleep 0.02; done; mkdir out; printf "\\377" >"out/a #1?"; exit 3'
    job_id = client.submit_job(["sh", "a.sh"], files={"a.sh": script}, env={"GO": str(tmp_path / "go")})["job_id"]

    log = client.job_logs(job_id, follow=True)
    assert next(log) == b"started\n"
    assert client.job(job_id)["status"] == "running"
    (tmp_path / "go").touch()
    whole = b"started\n" + b"".join(log)

    assert client.wait_for_job(job_id)["exit_code"] == 3
    assert b"".join(client.job_logs(job_id)) == whole
    assert job_id in [job["job_id"] for job in client.jobs("failed")]
    assert [(each["path"], each["size"]) for each in client.artifacts(job_id)] == [("out/a #1?", 1)]
    assert client.artifact(job_id, "out/a #1?") == b"\xff"
    assert [path.read_bytes() for path in client.download(job_id, tmp_path / "to")] == [b"\xff"]
    assert os.listdir(tmp_path / "to/out") == ["a #1?"]


def test_a_folder_arrives_without_its_secrets_and_a_repeat_gets_the_same_job(client, tmp_path, monkeypatch):
    secrets = dict.fromkeys([".env", ".git/config", ".openags/config.yaml", "data/key"], "secret")
    fill(tmp_path, {"run": "#!/bin/sh\nfind . ! -type d", ".gitignore": ".env", "a/big": "x" * 3_000_000, **secrets})
    (tmp_path / "run").chmod(0o755)
    (tmp_path / "link").symlink_to("a/big")
    os.link(tmp_path / "run", tmp_path / "twin")
    monkeypatch.setenv("REACH_DATA_DIR", str(tmp_path / "data"))
    key = unique("key")

    job_id = client.submit_job("./run", folder=tmp_path, request_id=key)["job_id"]

    listing = b"".join(client.job_logs(job_id, follow=True)).decode()
    assert sorted(listing.split()) == ["./.gitignore", "./a/big", "./link", "./run", "./twin"]
    os.utime(tmp_path / "run", (1, 1))
    assert client.submit_job("./run", folder=tmp_path, request_id=key)["job_id"] == job_id
    (tmp_path / "out").symlink_to("..")
    with pytest.raises(InvalidError):
        client.upload(tmp_path)


def test_a_folder_leaves_out_what_git_does(tmp_path):
    rules = "# note\n*.log\n!keep.log\n/top\nbuild/\ndocs/**/*.tmp\ncache/**\n\\#hash\n[^a]1\nspace \nstar\\*\n"
    names = "a.log keep.log top s/top s/b.log build/x s/build docs/a.tmp docs/b/c/d.tmp s/docs/a.tmp cache/a/b"
    names += " #hash a1 b1 space star* starry outer.bin s/own own excluded"
    folder = fill(tmp_path / "project", {".gitignore": rules, "s/.gitignore": "own\n!b.log"})
    fill(folder, dict.fromkeys(names.split(), ""))
    git = ["git", "-c", "core.excludesFile=", "-C"]
    subprocess.run([*git, tmp_path, "init", "--quiet"], check=True)
    fill(tmp_path, {".gitignore": "project/*.bin", ".git/info/exclude": "excluded"})

    pack(folder, archive := io.BytesIO())

    by_git = subprocess.check_output([*git, folder, "ls-files", "--others", "--exclude-standard"], text=True)
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as packed:
        assert sorted(entry.name for entry in packed if entry.isfile()) == sorted(by_git.split())


def test_a_running_job_is_cancelled(client):
    job_id = client.submit_job("sleep 600")["job_id"]
    until(lambda: client.job(job_id)["status"] == "running")

    assert client.cancel_job(job_id)["status"] == "cancelled"


def test_a_card_is_held_and_given_back(client):
    held = client.allocate_gpus(ttl="10m", gpu_model="test card")

    assert (held["device_ids"], held["cuda_env"]["CUDA_VISIBLE_DEVICES"]) == ([0], "0")
    with pytest.raises(BusyError):
        client.allocate_gpus(wait=1)
    client.cancel_job(held["job_id"])
    until(lambda: [card["state"] for card in client.gpus()] == ["free"])
