"""A 10-shot fine-tuning of owlvit-b32 from a cold cache, imports included, against the trunk passes within it."""

import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from _common import Targets, data_option


@click.command(help=__doc__)
@data_option
@click.option("--dataset", default="street")
@click.option("--config", type=click.Path(exists=True, path_type=Path), help="A recipe in place of the defaults.")
def main(data: Path, dataset: str, config: Path | None) -> None:
    start = time.perf_counter()
    from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

    from fsod_deploy import finetune
    from fsod_deploy.models.interface import Trunk

    moments: list[float] = []

    def note(module: object, *_: object) -> None:
        if isinstance(module, Trunk):
            moments.append(time.perf_counter())

    register_module_forward_pre_hook(note)
    register_module_forward_hook(note)
    with TemporaryDirectory() as folder:
        os.environ["FSOD_DEPLOY_CACHE"] = folder
        train = data / dataset / "train.json"
        finetune(train, Path(folder, "run"), config=config, model="owlvit-b32", shots=10, device="cpu")
    total, trunk = time.perf_counter() - start, sum(moments[1::2]) - sum(moments[::2])

    click.echo(f"{dataset}: {total:.0f} s in all, of which {trunk:.0f} s in {len(moments) // 2} trunk passes")
    targets = Targets()
    targets.at_most("Time, in times that of the trunk passes", total / trunk, 2)
    targets.at_most("Peak memory, GB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 4)
    targets.finish()


if __name__ == "__main__":
    main()
