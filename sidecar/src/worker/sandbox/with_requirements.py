"""Usage: CACHE OWN REQUIREMENTS [COMMAND...]. Runs the command in an environment that has the requirements.

The packages lie in a cached environment. The job gets an empty one, OWN, that falls back on it, so whatever the job
installs stays its own.
"""

import fcntl
import hashlib
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

SETUP_FAILED = 125

# The repository, and the branch, tag or commit that may follow its path.
GIT_URL = re.compile(r"git\+(?P<repository>[a-z]+://[^/\s]*/[^@#\s]*)(?:@(?P<reference>[^#\s]+))?")


def local_path(requirement: str) -> "Path | None":
    """Of a package among the job's own files."""
    name = requirement.split("[")[0]
    return Path(name) if os.path.isfile(name) or (os.path.isdir(name) and ("/" in name or name == ".")) else None


def list_references(repository: str, names: "list[str]") -> str:
    """Tried a few times, as pip does with its downloads."""
    command = ["git", "ls-remote", "--", repository, *names]
    for pause in (0.5, 2):
        try:
            return subprocess.check_output(command, text=True)
        except subprocess.CalledProcessError:
            time.sleep(pause)
    return subprocess.check_output(command, text=True)


def pinned(requirement: str) -> "str | None":
    """The requirement with today's commit in place of a branch or tag. None for a URL whose content may change."""
    git = GIT_URL.search(requirement)
    if not git:
        is_url = "://" in requirement or re.search(r"\bfile:", requirement)
        return None if is_url and not re.search(r"[#&]sha\d+=", requirement) else requirement
    reference = git["reference"] or "HEAD"
    if re.fullmatch(r"[0-9a-f]{40}", reference):
        return requirement
    # In pip's order: a branch, then a tag. An annotated tag's commit is listed with ^{}.
    names = [f"refs/heads/{reference}", f"refs/tags/{reference}^{{}}", f"refs/tags/{reference}", reference]
    listed = list_references(git["repository"], names)
    commits = {name: commit for commit, name in map(str.split, listed.splitlines())}
    for name in names:
        if name in commits:
            return f"{requirement[: git.start()]}git+{git['repository']}@{commits[name]}{requirement[git.end() :]}"
    return None


def site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


def create(folder: Path, fallbacks: "list[str]", with_pip: bool) -> None:
    venv.create(folder, symlinks=True, with_pip=with_pip)
    lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in fallbacks)
    (site_packages(folder) / "base.pth").write_text(lines)


def install(folder: Path, requirements: "list[str]", operands: "list[str]") -> None:
    print("[reach] installing", " ".join(requirements), flush=True)
    # What the profile or image has already, such as a large framework, is not installed again.
    create(folder, site.getsitepackages(), with_pip=True)
    with tempfile.TemporaryDirectory() as scratch:
        # A build writes into its source, which would change its hash.
        for path in filter(None, map(local_path, operands)):
            if path.is_dir() and not path.is_absolute() and ".." not in path.parts:
                shutil.copytree(path, Path(scratch, path), symlinks=True, dirs_exist_ok=True)
        operands = [
            f"{scratch}/{each}" if local_path(each) and Path(scratch, each.split("[")[0]).is_dir() else each
            for each in operands
        ]
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--"]
        if subprocess.call(pip + operands):
            raise OSError("pip could not install the requirements")


def fingerprint(environment: Path) -> str:
    """It changes when a file does, and so shows a job's edit or a power cut during the installation."""
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(environment):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(files):
            found = os.lstat(os.path.join(folder, name))
            digest.update(ascii((folder, name, found.st_size, found.st_ctime_ns)).encode())
    return digest.hexdigest()


def cached(cache: Path, requirements: "list[str]", pins: "list[str]") -> Path:
    digest = hashlib.sha256(repr((sys.prefix, sys.version, sorted(pins))).encode())
    # The job's own packages can change under the same name.
    for path in sorted(filter(None, map(local_path, pins))):
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            digest.update(bytes(file) + hashlib.sha256(file.read_bytes()).digest())
    cache.mkdir(parents=True, exist_ok=True)
    key = digest.hexdigest()[:32]
    # It holds the name and the fingerprint of the environment that was built last.
    with open(cache / f"{key}.lock", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        name, _, expected = record.read().partition(" ")
        if name and fingerprint(cache / name) == expected:
            return cache / name
        # A new folder, since running jobs may still use the one that has changed.
        folder = Path(tempfile.mkdtemp(prefix=f"{key}-", dir=cache))
        try:
            install(folder, requirements, pins)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        record.truncate(0)
        record.write(f"{folder.name} {fingerprint(folder)}")
        return folder


def lay_over(shared: Path, own: Path) -> None:
    create(own, [str(site_packages(shared))], with_pip=False)
    for program in (shared / "bin").iterdir():
        copy = own / "bin" / program.name
        if os.path.lexists(copy):
            continue
        with program.open("rb") if program.is_file() else open(os.devnull, "rb") as file:
            is_script = file.read(2) == b"#!"
        if is_script:
            # Its first lines name the interpreter, and so the environment that `pip` would install into.
            copy.write_bytes(program.read_bytes().replace(bytes(shared), bytes(own)))
            copy.chmod(0o755)
        else:
            copy.symlink_to(program)
    # Packages put data and headers beside those folders, and look for them under sys.prefix.
    for entry in shared.iterdir():
        if not os.path.lexists(own / entry.name):
            (own / entry.name).symlink_to(entry)


def prepare(cache: Path, own: Path, requirements: "list[str]") -> None:
    pins = [pin for pin in map(pinned, requirements) if pin]
    if len(pins) == len(requirements):
        lay_over(cached(cache, requirements, pins), own)
    else:
        install(own, requirements, requirements)
    (own / "ready").touch()


def main(cache: str, own: str, requirements: str, *command: str) -> None:
    folder = Path(own).resolve()
    try:
        # A container finds it ready, from an earlier one that had a network.
        if not (folder / "ready").exists():
            prepare(Path(cache).resolve(), folder, requirements.split("\n"))
    except (OSError, SystemExit, subprocess.CalledProcessError) as error:
        print("[reach] setup failed:", error, flush=True)
        sys.exit(SETUP_FAILED)
    os.environ.update(VIRTUAL_ENV=str(folder), PATH=f"{folder}/bin:{os.environ.get('PATH', os.defpath)}")
    if command:
        # A missing program is then reported as a shell would, not with a traceback.
        os.execvp("env", ["env", "--", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
