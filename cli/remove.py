"""fsod-deploy remove"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .live import server_option, task_argument

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("remove")
@task_argument
@server_option
@connection_options
@click.confirmation_option("--yes", "-y", prompt="Delete this task and all its versions?", help="Do not ask.")
def command(task: Path, servers: tuple[str, ...], connection: "Connection") -> None:
    """Delete a task with all its versions. A trunk goes with its last task."""
    from fsod_deploy import remove

    click.echo(f"Removed {', and '.join(remove(task, servers=servers, connection=connection))}.")
    for url in servers:
        click.echo(f"{url} no longer serves it.")
