"""A pattern of `.gitignore` as a regular expression, read as `reach job submit` reads it.

That is Git's syntax with `{a,b}` added. Patterns and paths are bytes, so `?` stands for one byte.
"""

from __future__ import annotations

import re

_TOKEN = re.compile(
    rb"""
      (?P<folders> (?<![^/]) \*\*/ )
    | (?P<rest> (?<![^/]) \*\*\Z )
    | (?P<star> \*+ )
    | \[ (?P<negation> [!^] | (?![!^]) ) (?P<members> (?: \[:[a-z]+:\] | . ) (?: \[:[a-z]+:\] | [^\]] )* ) \]
    | \\ (?P<escaped> . )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rb"\[:(?P<name>[a-z]+):\]|(?P<first>.)(?:-(?P<last>.))?", re.DOTALL)
_NAMED_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb"\t ",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb"\t-\r ",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}


def compile_glob(glob: bytes) -> re.Pattern[bytes] | None:
    """None for a pattern that is not well formed, which matches nothing."""
    # The choices so far of each brace that is open, after the pattern itself.
    groups = [[b""]]
    for token in _TOKEN.finditer(glob):
        is_in_braces = len(groups) > 1
        if token[0] == b"\\" or (token[0] == b"}" and not is_in_braces):
            return None
        if token[0] == b"{":
            groups.append([b""])
        elif token[0] == b"," and is_in_braces:
            groups[-1].append(b"")
        elif token[0] == b"}":
            choices = filter(None, groups.pop())
            groups[-1][-1] += b"(?:%b)" % b"|".join(choices)
        else:
            groups[-1][-1] += _translate(token)
    try:
        return re.compile(groups[0][0], re.DOTALL) if len(groups) == 1 else None
    except re.error:
        # A range that runs backwards.
        return None


def _translate(token: re.Match[bytes]) -> bytes:
    if token["folders"]:
        return b"(?:.*/)?"
    if token["rest"]:
        return b".*"
    if token["star"]:
        return b"[^/]*"
    if token["members"]:
        negation = b"^" if token["negation"] else b""
        return b"(?!/)[%b%b]" % (negation, _MEMBER.sub(_translate_member, token["members"]))
    if token[0] == b"?":
        return b"[^/]"
    return re.escape(token["escaped"] or token[0])


def _translate_member(member: re.Match[bytes]) -> bytes:
    if member["name"]:
        return _NAMED_CLASSES.get(member["name"], rb"\[")
    return b"%b-%b" % (re.escape(member["first"]), re.escape(member["last"] or member["first"]))
