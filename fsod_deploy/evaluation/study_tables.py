"""A study's results as tables: means and spreads over seeds, and differences between methods on the same splits."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from ..display import html_table
from ..files import staged, write_text
from .metrics import Metrics

FORMAT_VERSION = 1


class Result(NamedTuple):
    method: str
    shots: int
    seed: int
    metrics: Metrics


@dataclass(frozen=True)
class Row:
    """One method at one number of shots. A spread is the sample standard deviation, and None for one seed."""

    shots: int
    method: str
    seeds: int
    ap: float
    spread: float | None
    gain: float | None  # over the baseline method, seed by seed
    gain_spread: float | None
    ap50: float
    cohorts: dict[str, float | None]


def summarise(results: Sequence[Result], baseline: str) -> list[Row]:
    groups: dict[tuple[int, str], dict[int, Metrics]] = {}
    for result in sorted(results, key=lambda result: result.shots):
        groups.setdefault((result.shots, result.method), {})[result.seed] = result.metrics
    rows = []
    for (shots, method), by_seed in groups.items():
        each = list(by_seed.values())
        reference = groups.get((shots, baseline), {})
        # A best split has no counterpart among the baseline's splits.
        paired = method != baseline and "best-of" not in method and by_seed.keys() == reference.keys()
        gains = [by_seed[seed].ap - reference[seed].ap for seed in by_seed] if paired else []
        rows.append(
            Row(
                shots=shots,
                method=method,
                seeds=len(each),
                ap=mean(metrics.ap for metrics in each),
                spread=_spread([metrics.ap for metrics in each]),
                gain=_mean(gains),
                gain_spread=_spread(gains),
                ap50=mean(metrics.ap50 for metrics in each),
                cohorts={name: _mean([metrics.by_cohort[name] for metrics in each]) for name in each[0].by_cohort},
            )
        )
    return rows


def _table(rows: Sequence[Row], baseline: str) -> list[list[str]]:
    header = ["Shots", "Method", "Seeds", "AP", f"Over {baseline}", "AP50", *(f"AP {name}" for name in rows[0].cohorts)]
    lines = [header]
    for row in rows:
        figures = [_cell(row.ap, row.spread), _cell(row.gain, row.gain_spread, "+"), _cell(row.ap50)]
        lines.append([str(row.shots), row.method, str(row.seeds), *figures, *map(_cell, row.cohorts.values())])
    return lines


@dataclass(frozen=True, repr=False)
class StudyResults:
    runs: list[Result]
    baseline: str  # the method that the others are compared with

    @property
    def summary(self) -> list[Row]:
        return summarise(self.runs, self.baseline)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "baseline": self.baseline,
            "summary": [asdict(row) for row in self.summary],
            "runs": [result._asdict() | {"metrics": result.metrics.to_json()} for result in self.runs],
        }

    def to_markdown(self) -> str:
        header, *lines = _table(self.summary, self.baseline)
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))

    def write(self, folder: Path) -> None:
        write_text(folder / "results.md", self.to_markdown())
        write_text(folder / "results.json", json.dumps(self.to_json(), indent=2))
        write_text(folder / "results.csv", _csv(self.summary))
        _plot(self.summary, folder / "results.png")

    def __repr__(self) -> str:
        return f"StudyResults({len(self.runs)} runs of {', '.join(dict.fromkeys(run.method for run in self.runs))})"

    def _repr_html_(self) -> str:
        header, *lines = _table(self.summary, self.baseline)
        return html_table(repr(self), header, lines)


def _csv(rows: Sequence[Row]) -> str:
    records = [asdict(row) for row in rows]
    for record in records:
        record.update({f"ap_{name}": ap for name, ap in record.pop("cohorts").items()})
    table = io.StringIO()
    writer = csv.DictWriter(table, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return table.getvalue()


def _plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    counts = sorted({row.shots for row in rows} - {0})
    methods = list(dict.fromkeys(row.method for row in rows))
    for order, method in enumerate(methods):
        own = [row for row in rows if row.method == method]
        if not own[0].shots:
            axes.axhline(own[0].ap, color="grey", linestyle="--", label=method)
            continue
        places = [counts.index(row.shots) + 0.03 * (order - len(methods) / 2) for row in own]
        spreads = [row.spread or 0 for row in own]
        axes.errorbar(places, [row.ap for row in own], spreads, marker="o", capsize=3, label=method)
    axes.set(xticks=range(len(counts)), xticklabels=counts, xlim=(-0.5, len(counts) - 0.5))
    axes.set(xlabel="Boxes per class", ylabel="Test AP (mean and spread over seeds)")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    with staged(path) as scratch:
        figure.savefig(scratch, format="png", dpi=130)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return mean(known) if known else None


def _spread(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _cell(value: float | None, spread: float | None = None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.2f}" + ("" if spread is None else f" ± {spread:.2f}")
