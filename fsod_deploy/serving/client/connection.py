"""How a client reaches a server."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...errors import FsodError

_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Connection:
    """Settings for a TARGET that is a server. `https://` and `grpcs://` addresses use TLS."""

    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Sent with every request, such as a gateway's `Authorization`."""
    timeout: float = 300
    """Seconds to wait for an answer. A request that times out is not sent again."""
    retries: int = 2
    """How often a request is sent again, after a pause, if the server is busy or cannot be reached."""
    ca_file: str | os.PathLike[str] | None = None
    """The certificates to trust, as PEM, in place of the usual ones."""

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf or self.retries not in range(11):
            raise FsodError(f"Give a timeout above 0 and 0 to 10 retries; got {self.timeout} and {self.retries}.")
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise FsodError(f"The header {name!r} is not valid. Write it in printable ASCII, on one line.")
        if self.ca_file is not None and not os.path.isfile(self.ca_file):  # noqa: PTH113
            raise FsodError(f"{os.fspath(self.ca_file)} does not exist. Give the certificates as one PEM file.")
