"""Which sidecar to use, and as whom."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .errors import ForbiddenError


class Settings(NamedTuple):
    url: str
    token: str | None
    token_file: str | None
    context: str | None

    def __repr__(self) -> str:
        # Error reporters print local variables, and must not get the token.
        return f"Settings(url={self.url!r})"

    @classmethod
    def from_environment(cls) -> Settings:
        url, *others = (os.environ.get(f"REACH_{name.upper()}") or None for name in cls._fields)
        return cls(url or "http://127.0.0.1:9501", *others)

    def current_token(self) -> str | None:
        """A file is read each time, since a sidecar writes it when it starts and may replace it."""
        if self.token or not self.token_file:
            return self.token
        try:
            if token := Path(self.token_file).read_text("utf-8-sig").strip():
                return token
            cause = "it is empty"
        except OSError as error:
            cause = str(error.strerror)
        raise ForbiddenError.because("token_required", f"No token in {self.token_file}: {cause}.", retryable=True)
