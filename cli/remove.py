"""fsod-deploy remove"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .live import live_servers, server_option, task_argument

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("remove")
@task_argument
@server_option
@connection_options
@click.confirmation_option("--yes", "-y", prompt="Delete this task and all its versions?", help="Do not ask.")
def command(task: Path, servers: tuple[str, ...], connection: "Connection") -> None:
    """Delete a task with all its versions. A trunk goes with its last task."""
    from fsod_deploy.export import remove
    from fsod_deploy.runtime import find_task
    from fsod_deploy.serving import await_removal

    name = find_task(task)[1].name
    with live_servers(servers, connection) as transports:
        trunks = [step for step in remove(task) if step.startswith("trunk-")]
        click.echo(f"Removed {', and '.join([name, *trunks])}.")
        for url, transport in transports.items():
            await_removal(transport, url, name)
            click.echo(f"{url} no longer serves it.")
