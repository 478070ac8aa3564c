"""Which sidecar to use, and as whom."""

from __future__ import annotations

import os
import ssl
from pathlib import Path
from typing import NamedTuple

from .errors import ForbiddenError


class Settings(NamedTuple):
    url: str
    token: str | None
    token_file: str | None
    context: str | None
    ca_file: str | None

    def __repr__(self) -> str:
        # Error reporters print local variables, and must not get the token.
        return f"Settings(url={self.url!r})"

    @classmethod
    def from_environment(cls) -> Settings:
        url, *others = (os.environ.get(f"REACH_{name.upper()}") or None for name in cls._fields)
        return cls(url or "http://127.0.0.1:9501", *others)

    def tls(self) -> ssl.SSLContext:
        """It verifies the certificate and its name, against the CA file if there is one, else the system's roots."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.ca_file:
            tls.load_default_certs()
            return tls
        try:
            tls.load_verify_locations(self.ca_file)
        except OSError as error:
            raise ValueError(f"no certificate can be read from {self.ca_file} (ca_file or REACH_CA_FILE)") from error
        return tls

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
