"""fsod-deploy remove"""

from typing import Any

import click

from .connection_options import connection_options
from .live import server_option, task_argument


@click.command("remove")
@task_argument
@server_option
@connection_options
@click.confirmation_option("--yes", "-y", prompt="Delete this task and all its versions?", help="Do not ask.")
def command(**options: Any) -> None:
    """Delete a task with all its versions. A trunk goes with its last task."""
    from fsod_deploy import remove

    remove(on_message=click.echo, **options)
