"""fsod-deploy study"""

from pathlib import Path
from typing import Any

import click

from .shared import PATH, CommaList, device_option, images_option, json_option, print_json
from .training_options import NEGATIVES, training_options

_METHODS = (*NEGATIVES, "true-negatives", "exhaustive", "tfa-linear", "tfa-cosine")


@click.command("study")
@click.argument("train_data", metavar="TRAIN", type=PATH)
@click.argument("test_data", metavar="TEST", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="For the runs and the tables.")
@click.option("--shots", type=CommaList(click.IntRange(min=1)), default="10", metavar="K,...", help="[default: 10]")
@click.option("--seeds", type=click.IntRange(min=1), default=3, metavar="N", help="Seeds 0 to N - 1. [default: 3]")
@click.option(
    "--negatives",
    "methods",
    type=CommaList(click.Choice(_METHODS)),
    default="naive,pseudo",
    metavar="NAME,...",
    help=f"Any of {', '.join(_METHODS)}. [default: naive,pseudo]",
)
@click.option("--best-split", is_flag=True, help="Also give the last method each class's best shots, by --val.")
@click.option("--novel", type=CommaList(), metavar="NAME,...", help="Also report these classes and the rest apart.")
@training_options
@images_option
@device_option
@json_option
def command(
    train_data: Path,
    test_data: Path,
    out: Path,
    shots: tuple[int, ...],
    seeds: int,
    methods: tuple[str, ...],
    best_split: bool,
    novel: tuple[str, ...] | None,
    config: Path | None,
    images: Path | None,
    device: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare methods over shots and seeds, and write tables and a plot.

    Running it again goes on where it stopped. With longer lists of shots, seeds or methods, only the new runs train.
    """
    from fsod_deploy.data import read_further
    from fsod_deploy.evaluation import document, markdown, summarise, write_tables
    from fsod_deploy.training import Study, gather_settings, make_recipe, read_data

    settings = gather_settings(config, flags)
    train, validation = read_data(train_data, images, settings, own_validation=False)
    test = make_recipe(settings).label_mapping.apply(read_further(test_data, images, "test"))
    results = Study(train, test, validation, out, settings, novel or (), device).run(shots, seeds, methods, best_split)
    baseline = "naive" if "naive" in methods else methods[0]
    write_tables(results, baseline, out)
    if as_json:
        print_json(document(results, baseline))
    else:
        click.echo(markdown(summarise(results, baseline), baseline))
        click.echo(f"Wrote results.md, .csv, .json and .png in {out}.")
