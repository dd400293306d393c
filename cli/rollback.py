"""fsod-deploy rollback"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .live import print_version, server_option, task_argument

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("rollback")
@task_argument
@server_option
@connection_options
def command(task: Path, servers: tuple[str, ...], connection: "Connection") -> None:
    """Go back to a task's version before the current one. The later ones are kept, for `load`."""
    from fsod_deploy import rollback

    print_version(task, rollback(task, servers=servers, connection=connection), servers)
