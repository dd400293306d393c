"""What `load`, `rollback` and `remove` share: waiting for running servers to follow a change."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fsod_deploy import Connection
    from fsod_deploy.serving import Transport

task_argument = click.argument("task", metavar="REPO/TASK", type=click.Path(path_type=Path))
server_option = click.option(
    "--server", "servers", multiple=True, metavar="URL", help="Wait until this `serve --live` has followed. Repeatable."
)


@contextmanager
def live_servers(urls: tuple[str, ...], connection: "Connection") -> Iterator[dict[str, "Transport"]]:
    """Refuses, before anything is changed, a server that would not follow."""
    from fsod_deploy.serving import connect, require_live

    with ExitStack() as stack:
        transports = {url: stack.enter_context(closing(connect(url, connection)[0])) for url in urls}
        for url, transport in transports.items():
            require_live(transport, url)
        yield transports


def switch(task: Path, version: int | None, back: bool, servers: tuple[str, ...], connection: "Connection") -> None:
    from fsod_deploy.export import activate
    from fsod_deploy.runtime import find_task
    from fsod_deploy.serving import await_version

    with live_servers(servers, connection) as transports:
        record = activate(task, version, back=back)
        click.echo(f"{record.name} is at version {record.version}.")
        for url, transport in transports.items():
            await_version(transport, url, find_task(task)[0] / record.name, record)
            click.echo(f"{url} serves it.")
