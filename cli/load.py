"""fsod-deploy load"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .live import print_version, server_option, task_argument

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("load")
@task_argument
@click.option("--version", type=click.IntRange(min=1), metavar="N", help="[default: the newest]")
@server_option
@connection_options
def command(task: Path, version: int | None, servers: tuple[str, ...], connection: "Connection") -> None:
    """Make a version of a task the current one, which live servers then load.

    A version that fails to load leaves the old one serving. With --server, the exit status is then 1.
    """
    from fsod_deploy import load_version

    print_version(task, load_version(task, version, servers=servers, connection=connection), servers)
