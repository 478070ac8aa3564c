import os

import pytest
from reach_client import BusyError, Client, InvalidError
from support import fill, unique, until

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


def finished(client, script):
    job = client.wait_for_job(client.submit_job(script)["job_id"])
    assert job["status"] == "succeeded"
    return job["job_id"]


def test_artifacts_come_back_as_they_were_written(client, tmp_path):
    script = """
        mkdir -p runs/1 empty/inner links
        echo best >runs/1/model; chmod 600 runs/1/model; touch -d 2020-01-02T03:04:05.5Z runs/1/model
        echo true >run; chmod 777 run
        ln -s runs/1 latest; ln -s ../runs/1/model links/best
    """
    job_id = finished(client, script)

    umask = os.umask(0o027)
    try:
        client.download(job_id, tmp_path)
        saved = client.download(job_id, tmp_path)
    finally:
        os.umask(umask)

    assert sorted(saved) == [tmp_path / path for path in ("links/best", "run", "runs/1/model")]
    assert [(tmp_path / path).stat().st_mode & 0o777 for path in ("run", "runs/1/model")] == [0o750, 0o600]
    assert (tmp_path / "runs/1/model").stat().st_mtime == 1577934245.5
    assert [os.readlink(tmp_path / path) for path in ("latest", "links/best")] == ["runs/1", "../runs/1/model"]
    assert os.listdir(tmp_path / "empty/inner") == []


def test_a_download_writes_nothing_through_the_links_of_an_earlier_one(client, tmp_path):
    client.download(finished(client, "mkdir a; echo first >a/model; ln -s a latest; ln -s a/model best"), tmp_path)

    client.download(finished(client, "echo second >best"), tmp_path)
    with pytest.raises(NotADirectoryError, match="behind the link latest"):
        client.download(finished(client, "mkdir latest; echo third >latest/model"), tmp_path)

    assert [(tmp_path / path).read_text() for path in ("a/model", "best")] == ["first\n", "second\n"]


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
