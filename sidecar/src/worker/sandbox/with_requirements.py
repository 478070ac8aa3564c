"""Usage: CACHE REQUIREMENTS [COMMAND...]. Runs the command in a cached environment that has the requirements."""

import fcntl
import hashlib
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

SETUP_FAILED = 125


def build(folder: Path, requirements: "list[str]") -> None:
    print("[reach] installing", " ".join(requirements), flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    # What the profile or image has already, such as a large framework, is not installed again.
    own_packages = next(folder.glob("lib/*/site-packages"))
    (own_packages / "base.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--"]
    subprocess.run(pip + requirements, check=True)
    (folder / "ready").touch()


def environment(cache: Path, requirements: "list[str]") -> Path:
    digest = hashlib.sha256(repr((sys.prefix, sys.version, sorted(requirements))).encode())
    # A package among the job's own files can change under the same name.
    for path in sorted(Path(each) for each in requirements if each.startswith(".") or each.endswith(".whl")):
        for file in [path] if path.is_file() else sorted(path.rglob("*")):
            digest.update(file.read_bytes() if file.is_file() else b"")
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
        print("[reach]", error, flush=True)
        sys.exit(SETUP_FAILED)
    os.environ.update(VIRTUAL_ENV=str(folder), PATH=f"{folder}/bin:{os.environ.get('PATH', os.defpath)}")
    if command:
        # A missing program is then reported as a shell would, not with a traceback.
        os.execvp("env", ["env", "--", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
