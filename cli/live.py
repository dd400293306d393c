"""What `load`, `rollback` and `remove` share."""

from pathlib import Path

import click

task_argument = click.argument("task", metavar="REPO/TASK", type=click.Path(path_type=Path))
server_option = click.option(
    "--server", "servers", multiple=True, metavar="URL", help="Wait until this `serve --live` has followed. Repeatable."
)


def print_version(task: Path, version: int, servers: tuple[str, ...]) -> None:
    from fsod_deploy.runtime import find_task

    click.echo(f"{find_task(task)[1].name} is at version {version}.")
    for url in servers:
        click.echo(f"{url} serves it.")
