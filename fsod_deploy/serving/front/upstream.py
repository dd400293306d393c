"""What the front needs to know of the Triton behind it."""

from typing import NamedTuple, Protocol

NOT_READY = "The server is not ready: Triton is starting. Try again shortly."


class Address(NamedTuple):
    host: str
    http: int
    grpc: int


class Upstream(Protocol):
    address: Address | None
    """None while Triton starts, or starts again."""

    def is_whole(self) -> bool:
        """Whether Triton and all its steps are alive just now."""
        ...
