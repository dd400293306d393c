"""Finding a server behind an address, and the tasks on it."""

from contextlib import suppress
from urllib.parse import unquote, urlsplit

from ...errors import FsodError
from ...runtime import RECORD_PARAMETER, STEP_NAME, TaskRecord, parse_record
from .connection import Connection
from .grpc import GrpcTransport
from .http import HttpTransport
from .state import read_state
from .transport import Refused, Transport

_PORTS = {"http": 8000, "grpc": 8001, "https": 443, "grpcs": 443}


def connect(url: str, connection: Connection | None) -> tuple[Transport, str]:
    """The server's transport, and the task in the address, which may be empty."""
    if not isinstance(connection, Connection | None):
        raise FsodError(f"`connection` must be a fsod_deploy.Connection; got {type(connection).__name__}.")
    with suppress(ValueError):
        parts = urlsplit(url)
        task = unquote(parts.path.strip("/"))
        if parts.hostname and "/" not in task and parts.scheme in _PORTS:
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            kind = HttpTransport if parts.scheme.startswith("http") else GrpcTransport
            return kind(parts.scheme, host, parts.port or _PORTS[parts.scheme], connection or Connection()), task
    raise FsodError(
        f"{url} is not a served task's address. Use http://host:port/TASK or grpc://host:port/TASK, "
        "or https:// or grpcs:// for TLS."
    )


def served_task(transport: Transport, model: str) -> TaskRecord | None:
    with suppress(Refused):
        if parameter := transport.config(model).get("parameters", {}).get(RECORD_PARAMETER):
            return parse_record(parameter["string_value"], f"The served model {model}").model_copy(
                update={"name": model}
            )
    return None


def served_tasks(transport: Transport, url: str) -> dict[str, TaskRecord]:
    names: list[str] = []
    with suppress(Refused):
        names = list(state.heads) if (state := read_state(transport)) else transport.models()
    tasks = {name: task for name in names if not STEP_NAME.fullmatch(name) and (task := served_task(transport, name))}
    if not tasks:
        raise FsodError(f"{url} serves no task of fsod-deploy. Serve one with: fsod-deploy serve REPO")
    return tasks
