"""fsod-deploy load"""

from typing import Any

import click

from .connection_options import connection_options
from .live import server_option, task_argument


@click.command("load")
@task_argument
@click.option("--version", type=click.IntRange(min=1), metavar="N", help="[default: the newest]")
@server_option
@connection_options
def command(**options: Any) -> None:
    """Make a version of a task the current one, which live servers then load.

    A version that fails to load leaves the old one serving. With --server, the exit status is then 1.
    """
    from fsod_deploy import load_version

    load_version(on_message=click.echo, **options)
