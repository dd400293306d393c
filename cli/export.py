"""fsod-deploy export"""

from pathlib import Path
from typing import Any

import click

from .shared import PATH, device_option, images_option, json_option, print_json


@click.command("export")
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="REPO", help="The model repository to make or add to.")
@click.option("--name", metavar="TASK", help="The served model's name. [default: the run's folder name]")
@click.option("--format", type=click.Choice(["onnx", "tensorrt", "detectron2"]), default="onnx", show_default=True)
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32", show_default=True)
@click.option("--check", type=PATH, metavar="DATA", help="Check parity, and AP, on this. [default: the run's images]")
@images_option
@click.option("--max-batch", type=click.IntRange(1, 256), default=8, metavar="N", help="Images per pass. [default: 8]")
@click.option("--proposals", type=int, metavar="N", help="For Detic: fewer are faster. --check shows the cost in AP.")
@device_option
@json_option
def command(run: Path, out: Path, device: str | None, as_json: bool, **options: Any) -> None:
    """Add a run to a Triton model repository, after checking that the export gives the run's detections.

    With --format detectron2, REPO/TASK gets a Detic checkpoint in the official layout instead.
    """
    import shlex

    from fsod_deploy import export

    if options["format"] == "detectron2":
        path = export(run, out, **options)
        if as_json:
            print_json({"path": str(path), "format": "detectron2"})
        else:
            click.echo(f"Wrote {path}. Its overrides.yaml has the settings to put over Detic's own config.")
        return
    from fsod_deploy.export import check_request

    request = check_request(run, out, **options)
    from fsod_deploy.export import export_run

    exported = export_run(request, device)
    record, parity = exported.record, exported.parity
    if as_json:
        fields = record.model_dump(include={"name", "version", "model", "format", "precision"})
        print_json({"path": str(exported.path), **fields, "parity": parity})
        return
    ap = f" AP {parity['export_ap']:.2f}, and the run's is {parity['run_ap']:.2f}." if "run_ap" in parity else ""
    click.echo(
        f"Parity holds: {parity['matched']} of {parity['compared']} detections in {parity['images']} images match, "
        f"with scores within {parity['worst_score_error']:.1g}.{ap}"
    )
    if "ap_with_all_proposals" in parity:
        click.echo(f"With all its proposals, the run's AP is {parity['ap_with_all_proposals']:.2f}.")
    click.echo(f"Wrote {exported.path}, version {record.version}. Next: fsod-deploy serve {shlex.quote(str(out))}")
