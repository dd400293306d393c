"""fsod-deploy rollback"""

from typing import Any

import click

from .connection_options import connection_options
from .live import server_option, task_argument


@click.command("rollback")
@task_argument
@server_option
@connection_options
def command(**options: Any) -> None:
    """Go back to a task's version before the current one. The later ones are kept, for `load`."""
    from fsod_deploy import rollback

    rollback(on_message=click.echo, **options)
