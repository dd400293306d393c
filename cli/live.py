"""What `load`, `rollback` and `remove` share."""

import click

from .shared import PATH

task_argument = click.argument("task", metavar="REPO/TASK", type=PATH)
server_option = click.option(
    "--server", "servers", multiple=True, metavar="URL", help="Wait until this `serve --live` has followed. Repeatable."
)
