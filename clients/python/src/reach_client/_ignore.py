"""The rules of `.gitignore` files. Git itself is often missing where agents run."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    base: Path
    parts: Sequence[str]
    only_folders: bool
    ignores: bool


def rules_in(file: Path, base: Path) -> list[Rule]:
    rules = []
    for line in file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []:
        pattern = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
        if not pattern or line.startswith("#"):
            continue
        # fnmatch has no backslash, and writes a negated class with "!".
        glob = re.sub(r"\\(.)", lambda found: re.sub(r"[*?[]", r"[\g<0>]", found[1]), pattern.replace("[^", "[!"))
        parts = glob.strip("/").split("/")
        is_anchored = "/" in glob.rstrip("/")
        rules.append(Rule(base, parts if is_anchored else ["**", *parts], glob.endswith("/"), not line.startswith("!")))
    return rules


def rules_above(folder: Path) -> list[Rule]:
    """Those that the repository around `folder` has for it."""
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if root is None:
        return []
    rules = rules_in(root / ".git/info/exclude", root)
    for parent in reversed(folder.parents):
        if parent.is_relative_to(root):
            rules += rules_in(parent / ".gitignore", parent)
    return rules


def is_ignored(path: Path, is_folder: bool, rules: Sequence[Rule]) -> bool:
    for rule in reversed(rules):
        if (is_folder or not rule.only_folders) and _matches(rule.parts, path.parts[len(rule.base.parts) :]):
            return rule.ignores
    return False


def _matches(globs: Sequence[str], names: Sequence[str]) -> bool:
    if not globs or not names:
        return not globs and not names
    if globs[0] == "**":
        return len(globs) == 1 or any(_matches(globs[1:], names[skipped:]) for skipped in range(len(names)))
    return fnmatch.fnmatchcase(names[0], globs[0]) and _matches(globs[1:], names[1:])
