"""fsod-deploy tasks"""

from typing import Any

import click

from .connection_options import connection_options
from .shared import PLACE, json_option, print_json, print_table


@click.command("tasks")
@click.argument("place", metavar="REPO|URL", type=PLACE)
@connection_options
@json_option
def command(as_json: bool, **options: Any) -> None:
    """List a repository's tasks and their versions, or what a server runs."""
    from fsod_deploy import tasks

    rows = tasks(**options)
    if as_json:
        print_json(rows)
        return
    header = "Task", "Current", "Model", "Format", "Precision", "Versions", "Classes", "Trunk"
    short = [row | {"versions": ", ".join(map(str, row["versions"])), "classes": len(row["classes"])} for row in rows]
    print_table(header, [list(row.values()) for row in short])
