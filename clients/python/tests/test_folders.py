"""A folder makes the same bundle, whether the client or `reach job submit` packs it."""

import io
import os
import subprocess
import tarfile

import pytest
from reach_client._bundle import pack
from support import fill, unique

RULES = r"""
# note
*.log
!keep.log
/top
build/
docs/**/*.tmp
cache/**
\#hash
[^a]1
[[:digit:]]x
star\*
*.{bak,old}
unclosed{
tracked
"""
IGNORED = "a.log top build/x docs/a.tmp docs/b/c/d.tmp cache/a/b #hash b1 7x star* a.bak space s/own tracked"
SETTINGS = ".openags/key s/.agent-reach/key data/key"
KEPT = "keep.log s/top s/b.log s/build s/docs/a.tmp a1 starry own unclosed{ s/.env a/b a.b a-b Z \uff5e \U0001f600"
# Around the 100 bytes of a header's field, and cut within a character or after a dot.
LONG = ["n" * 100, "n" * 101, f"x{'é' * 60}/{'n' * 120}", f"{'d' * 98}/.hidden"]
LINKS = {"to-folder": "s/", "s/up": ".././a//b", "dangling": "./none", "to-long": LONG[2], "to-deep": LONG[3]}
ALWAYS_SENT = {*KEPT.split(), *LONG, ".gitignore", "s/.gitignore", "run", "twin"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "outer/project"
    fill(folder, dict.fromkeys([*f"{IGNORED} {SETTINGS} {KEPT}".split(), *LONG], "text"))
    fill(folder, dict.fromkeys([".env", "outer.bin", "excluded", "inner/a.log", "inner/local"], ""))
    fill(folder, {".gitignore": f"\ufeffspace \r{RULES}", "s/.gitignore": "own\n!b.log\n!.env"})
    fill(folder, {"run": "#!/bin/sh", "inner/.git/info/exclude": "local"})
    (folder / "run").chmod(0o700)
    (folder / "empty").mkdir()
    os.link(folder / "run", folder / "twin")
    os.mkfifo(folder / "pipe")
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    fill(tmp_path, {"outer/.gitignore": "project/*.bin", "home/.config/git/ignore": ".env"})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", os.devnull)
    monkeypatch.setenv("REACH_DATA_DIR", str(folder / "data"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def sent_by_both(mesh, operator):
    """Submits a folder with one key from the command and then from the client, and returns the names of its files."""

    def submit(folder):
        key, queue = unique("key"), "unserved"
        flags = ["--dir", folder, "--request-id", key, "--queue", queue]
        command = [os.environ["REACH"], "job", "submit", *flags, "--", "true"]
        variables = {**os.environ, "REACH_URL": mesh.url, "REACH_TOKEN": mesh.operator}
        job_id = subprocess.check_output(command, env=variables, text=True).strip()
        assert operator.submit_job(["true"], folder=folder, request_id=key, queue=queue)["job_id"] == job_id
        operator.cancel_job(job_id)

        pack(folder, archive := io.BytesIO())
        with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as packed:
            return {entry.name for entry in packed if entry.isfile()}

    return submit


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", folder, *words], check=True)


def test_outside_a_repository_the_folders_above_have_no_say(project, sent_by_both):
    assert sent_by_both(project) == {*ALWAYS_SENT, "outer.bin", "excluded"}


def test_in_a_repository_its_rules_count_even_for_tracked_files_and_end_at_an_inner_one(project, sent_by_both):
    git(project.parent, "init", "--quiet")
    git(project, "add", "--force", "tracked")
    fill(project.parent, {".git/info/exclude": "excluded"})

    assert sent_by_both(project) == {*ALWAYS_SENT, "inner/a.log"}


def test_a_worktree_follows_its_repository_and_the_global_file_that_git_is_set_to(project, sent_by_both, tmp_path):
    git(project.parent, "init", "--quiet")
    git(project.parent, "commit", "--quiet", "--allow-empty", "--message", "Start")
    git(project.parent, "worktree", "add", "--quiet", tmp_path / "tree")
    git(project.parent, "config", "--global", "core.excludesFile", "~/ignored")
    fill(tmp_path, {"outer/.git/info/exclude": "excluded", "home/ignored": "*.key"})
    fill(tmp_path / "tree", dict.fromkeys(["excluded", "a.key", "kept"], ""))

    assert sent_by_both(tmp_path / "tree") == {"kept"}
