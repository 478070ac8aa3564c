"""Which files Git's ignore files name, by the rules of `reach job submit`.

Git itself would choose other files now and then, and is often missing where agents run.
"""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ._glob import compile_glob

_EXCLUDES_SETTING = re.compile(rb'^\s*excludesfile\s*=\s*"?\s*(\S+?)\s*"?\s*$', re.IGNORECASE | re.MULTILINE)
_WITHOUT_TRAILING_SPACES = re.compile(rb"((?:\\.|[^\\])*?) *", re.DOTALL)


class _Rule(NamedTuple):
    # Where the part of a path begins that the pattern is about.
    start: int
    pattern: re.Pattern[bytes]
    only_folders: bool
    ignores: bool


@dataclass(frozen=True)
class Rules:
    """Those in force in one folder. The first that matches decides."""

    is_in_repository: bool
    from_user: tuple[_Rule, ...]
    from_repository: tuple[_Rule, ...] = ()
    from_folders: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, root: Path) -> Rules:
        """Outside a repository, the folders above have no say."""
        top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), None)
        rules = cls(top is not None, _rules_in(_excludes_file(root) or _global_file(), top or root))
        for parent in reversed(root.parents):
            if top and parent.is_relative_to(top):
                rules = rules.inside(parent)
        return rules

    def inside(self, folder: Path) -> Rules:
        starts_anew = self.is_in_repository and any(os.path.exists(folder / name) for name in (".git", ".jj"))
        outer = Rules(True, self.from_user) if starts_anew else self
        return replace(
            outer,
            from_repository=_rules_in(_exclude_file(folder), folder) + outer.from_repository,
            from_folders=_rules_in(folder / ".gitignore", folder) + outer.from_folders,
        )

    def ignore(self, path: Path, is_folder: bool) -> bool:
        name = os.fsencode(path.as_posix())
        for rule in self.from_folders + self.from_repository + self.from_user:
            if (is_folder or not rule.only_folders) and rule.pattern.fullmatch(name, rule.start):
                return rule.ignores
        return False


def _read(file: str | Path) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError:
        return b""


def _excludes_file(folder: Path) -> Path | None:
    """Only Git reads its settings in full, with their includes, quotes and a repository's own."""
    command = ["git", "config", "--path", "--null", "core.excludesFile"]
    try:
        printed = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    except OSError:
        return None
    return folder / os.fsdecode(printed[:-1]) if printed else None


def _global_file() -> Path:
    home = Path(os.path.expanduser("~"))
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
    candidates = [
        os.environ.get("GIT_CONFIG_GLOBAL") or os.devnull,
        str(home / ".gitconfig"),
        str(settings / "config"),
        os.environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig",
    ]
    for candidate in candidates:
        if found := _EXCLUDES_SETTING.search(_read(candidate)):
            return Path(os.path.expanduser(os.fsdecode(found[1])))
    return settings / "ignore"


def _exclude_file(folder: Path) -> Path:
    """In a linked worktree `.git` is a file, which leads to the folder that all worktrees share."""
    git = folder / ".git"
    if pointer := re.match(rb"gitdir: ([^\r\n]+)", _read(git)):
        own = folder / os.fsdecode(pointer[1])
        if shared := _read(own / "commondir").strip():
            git = own / os.fsdecode(shared)
    return git / "info/exclude"


def _rules_in(file: Path, base: Path) -> tuple[_Rule, ...]:
    """The last line comes first."""
    start = len(os.fsencode(base.as_posix()).rstrip(b"/")) + 1
    lines = re.split(rb"\r?\n", _read(file).removeprefix(b"\xef\xbb\xbf"))
    return tuple(rule for line in reversed(lines) if (rule := _rule(line, start)))


def _rule(line: bytes, start: int) -> _Rule | None:
    trimmed = _WITHOUT_TRAILING_SPACES.fullmatch(line)
    if not trimmed or line.startswith(b"#"):
        return None
    text = trimmed[1].removeprefix(b"!")
    glob = re.sub(rb"\\?/\Z", b"", text)
    if not glob:
        return None
    pattern = compile_glob(glob.removeprefix(b"/") if b"/" in glob else b"**/" + glob)
    if not pattern:
        return None
    return _Rule(start, pattern, only_folders=text.endswith(b"/"), ignores=not line.startswith(b"!"))
