"""A run's AP on DATA, beside that of its export on Triton."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from _common import Targets, fsod_deploy, run_argument

from fsod_deploy.data.formats.coco_writer import write_coco
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.serving.server.triton import Server


@click.command(help=__doc__)
@run_argument
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--precision", type=click.Choice(["fp32", "int8"]), default="fp32")
@click.option("--protocol", "protocols", type=click.Choice(["http", "grpc"]), multiple=True, default=["http", "grpc"])
@click.option("--first", type=int, metavar="N", help="Only DATA's first N images.")
def main(run: Path, data: Path, precision: str, protocols: tuple[str, ...], first: int | None) -> None:
    with TemporaryDirectory() as folder:
        dataset = read_dataset(data, role="test")
        write_coco(replace(dataset, samples=dataset.samples[:first]), Path(folder, "labels.json"))
        _compare(run, Path(folder, "labels.json"), precision, protocols)


def _compare(run: Path, data: Path, precision: str, protocols: tuple[str, ...]) -> None:
    targets = Targets()
    own = fsod_deploy("evaluate", run, data)
    click.echo(f"The run: {own['ap']:.3f} AP, {own['ap50']:.3f} AP50")
    with TemporaryDirectory() as repository:
        fsod_deploy("export", run, "--out", repository, "--name", "task", "--precision", precision)
        with Server(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
            for protocol in protocols:
                url = server.http_url if protocol == "http" else server.grpc_url
                served = fsod_deploy("evaluate", f"{url}/task", data)["ap"]
                click.echo(f"{precision} over {protocol}: {served:.3f} AP")
                targets.at_most(f"{protocol}, AP apart", abs(served - own["ap"]), 0.2 if precision == "fp32" else 0.5)
    targets.finish()


if __name__ == "__main__":
    main()
