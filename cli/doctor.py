"""fsod-deploy doctor"""

import click

from .shared import json_option, print_json


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Report what this machine can run, with the fix for each gap. Nothing is downloaded."""
    from fsod_deploy import doctor

    findings = doctor()
    if as_json:
        print_json({"checks": [finding._asdict() | {"ok": finding.fix is None} for finding in findings]})
        return
    width = max(len(finding.name) for finding in findings)
    for name, found, fix in findings:
        mark = click.style("gap", fg="yellow") if fix else click.style("ok ", fg="green")
        click.echo(f"{mark}  {name:{width}}  {found}" + (f"\n{'':{width + 7}}{fix}" if fix else ""))
