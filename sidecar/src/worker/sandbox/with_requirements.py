"""Usage: CACHE REQUIREMENTS [COMMAND...]. Runs the command in a cached environment that has the requirements."""

import fcntl
import hashlib
import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

SETUP_FAILED = 125


def local_path(requirement: str) -> "Path | None":
    """Of a package among the job's own files."""
    name = requirement.split("[")[0]
    return Path(name) if os.path.isfile(name) or (os.path.isdir(name) and ("/" in name or name == ".")) else None


def build(folder: Path, requirements: "list[str]") -> None:
    print("[reach] installing", " ".join(requirements), flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    # What the profile or image has already, such as a large framework, is not installed again.
    inherited = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (next(folder.glob("lib/*/site-packages")) / "base.pth").write_text(inherited)
    with tempfile.TemporaryDirectory() as scratch:
        # A build writes into its source, which would change its hash.
        for path in filter(None, map(local_path, requirements)):
            if path.is_dir() and not path.is_absolute() and ".." not in path.parts:
                shutil.copytree(path, Path(scratch, path), symlinks=True, dirs_exist_ok=True)
        operands = [
            f"{scratch}/{each}" if local_path(each) and Path(scratch, each.split("[")[0]).is_dir() else each
            for each in requirements
        ]
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--"]
        if subprocess.call(pip + operands):
            raise OSError("pip could not install the requirements")
    (folder / "ready").touch()


def environment(cache: Path, requirements: "list[str]") -> Path:
    digest = hashlib.sha256(repr((sys.prefix, sys.version, sorted(requirements))).encode())
    # The job's own packages can change under the same name.
    for path in sorted(filter(None, map(local_path, requirements))):
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            digest.update(bytes(file) + hashlib.sha256(file.read_bytes()).digest())
    folder = cache / digest.hexdigest()[:32]
    if not (folder / "ready").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "ready").exists():
                build(folder, requirements)
    return folder


def main(cache: str, requirements: str, *command: str) -> None:
    try:
        folder = environment(Path(cache).resolve(), requirements.split("\n"))
    except (OSError, SystemExit, subprocess.CalledProcessError) as error:
        print("[reach] setup failed:", error, flush=True)
        sys.exit(SETUP_FAILED)
    os.environ.update(VIRTUAL_ENV=str(folder), PATH=f"{folder}/bin:{os.environ.get('PATH', os.defpath)}")
    if command:
        # A missing program is then reported as a shell would, not with a traceback.
        os.execvp("env", ["env", "--", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
