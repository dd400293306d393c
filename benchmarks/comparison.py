"""How often the interval of `evaluate --against` holds the true difference of two simulated detectors."""

import runpy

import click
import numpy as np
from _common import ROOT, Targets

from fsod_deploy.evaluation import compare, score

simulate = runpy.run_path(str(ROOT / "tests" / "evaluation" / "simulation.py"))["simulate"]
_SHARES = 0.6, 0.3, 0.07, 0.03


@click.command(help=__doc__)
@click.option("--trials", default=200)
def main(trials: int) -> None:
    targets = Targets()
    dataset, first, second = simulate(10**6, 10_000, (1, 0.5), _SHARES)
    ours, theirs = score(dataset, first), score(dataset, second)
    truth = [ours.ap - theirs.ap, *((ours.per_class[k] or 0) - (theirs.per_class[k] or 0) for k in dataset.names)]
    for images in (10, 30, 100):
        held: list[list[bool]] = [[] for _ in truth]
        for seed in range(trials):
            dataset, first, second = simulate(seed, images, (1, 0.5), _SHARES)
            comparison = compare(dataset, (first, second), ("A", "B"))
            for some, true, found in zip(
                held, truth, (comparison.overall, *comparison.per_class.values()), strict=True
            ):
                if found and found.interval:
                    some.append(found.interval[0] <= true <= found.interval[1])
        click.echo(f"{images} images, by class: {', '.join(f'{sum(some)} of {len(some)}' for some in held[1:])}")
        targets.at_least(
            f"Share of overall intervals that hold the truth, {images} images", np.mean(held[0]).item(), 0.9
        )
    targets.finish()


if __name__ == "__main__":
    main()
