"""fsod-deploy tasks"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .shared import PLACE, json_option, print_json, print_table

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("tasks")
@click.argument("place", metavar="REPO|URL", type=PLACE)
@connection_options
@json_option
def command(place: str, connection: "Connection", as_json: bool) -> None:
    """List a repository's tasks and their versions, or what a server runs."""
    from contextlib import closing

    from fsod_deploy.runtime import list_versions, require_tasks
    from fsod_deploy.serving import connect, read_state, served_tasks

    if "://" in place:
        with closing(connect(place, connection)[0]) as transport:
            tasks, state = list(served_tasks(transport, place).values()), read_state(transport)
        versions = {task.name: [task.version] for task in tasks}
        for name, failure in state.failures.items() if state else ():
            click.echo(f"Warning: The current version of {name} does not load: {failure.reason}", err=True)
    else:
        tasks = require_tasks(Path(place))
        versions = {task.name: list(list_versions(Path(place, task.name))) for task in tasks}
    rows = [
        task.model_dump(include={"name", "version", "model", "format", "precision"})
        | {"versions": versions[task.name], "classes": task.decoding.classes, "trunk": task.steps.trunk}
        for task in tasks
    ]
    if as_json:
        print_json(rows)
        return
    header = "Task", "Current", "Model", "Format", "Precision", "Versions", "Classes", "Trunk"
    short = [row | {"versions": ", ".join(map(str, row["versions"])), "classes": len(row["classes"])} for row in rows]
    print_table(header, [list(row.values()) for row in short])
