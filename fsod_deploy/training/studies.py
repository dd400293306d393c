"""Shots x seeds x methods, each a run that is scored on one test set. A killed study goes on where it stopped."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from ..data import (
    Dataset,
    Labels,
    class_indices,
    count_seen,
    draw_split,
    load_json,
    merge_splits,
    shared_images,
    without_trained,
)
from ..errors import FsodError, check_format_version
from ..evaluation import Metrics, Result, check_scorable, compare_classes, evaluate
from ..files import checksum_of, sha256_of, write_text
from ..progress import log, under_torchrun
from ..runs import current_settings, is_run, read_manifest
from .planning.job import NewTimer, OpenTeacher, plan
from .settings import Recipe
from .settings_file import own_recipe, read_settings

R = TypeVar("R")

FORMAT_VERSION = 1
MANIFEST = "study.json"
ZERO_SHOT = "zero-shot"
_VARIED = {"shots", "seed", "negatives"}

# Each method is a kind of split, and some settings.
METHODS: dict[str, tuple[Labels, dict[str, Any]]] = {
    "naive": ("federated", {"negatives": "naive"}),
    "fed": ("federated", {"negatives": "fed"}),
    "inverse-fed": ("federated", {"negatives": "inverse-fed"}),
    "declared": ("federated", {"negatives": "declared"}),
    "pseudo": ("federated", {"negatives": "pseudo"}),
    "completed": ("federated", {"negatives": "completed"}),
    "true-negatives": ("true-negatives", {"negatives": "declared"}),
    "exhaustive": ("exhaustive", {"negatives": "naive"}),
    "tfa-linear": ("federated", {"negatives": "naive", "classifier": "linear", "train": "classifier,box"}),
    "tfa-cosine": ("federated", {"negatives": "naive", "classifier": "cosine", "train": "classifier,box"}),
    "digeo": ("federated", read_settings(own_recipe("digeo"))),
}


@dataclass(frozen=True)
class Study:
    train: Dataset
    test: Dataset
    validation: Dataset | None
    out: Path
    recipe: Recipe
    novel: Sequence[str] = ()
    device: str | None = None
    devices: int | None = None
    new_timer: NewTimer | None = None
    open_teacher: OpenTeacher | None = None

    def run(self, shots: Sequence[int], seeds: int, methods: Sequence[str], best_split: bool) -> list[Result]:
        """`best_split` adds, for the last of `methods`, a run on each class's best shots among the seeds."""
        self._on_main(lambda: self._check(methods, best_split))
        untrained = {"steps": 0, "cut": False} | dict.fromkeys(("max_latency", "minutes", "student", "student_weights"))
        results = [self._result(ZERO_SHOT, 0, 0, self.train, untrained)]
        for count, seed, method in product(shots, range(seeds), methods):
            labels, settings = METHODS[method]
            split = draw_split(self.train, count, seed, labels, backgrounds=False)
            if method == "digeo" and self.novel:  # it learns from all the base classes' boxes, not from a balanced set
                novel = class_indices(self.train, self.novel)
                split = merge_splits([split if index in novel else self.train for index in range(len(split.names))])
            results.append(self._result(method, count, seed, split, settings))
        if best_split and self.validation:
            for count in shots:
                split = self._best_split(methods[-1], count, seeds, self.validation)
                name = f"{methods[-1]}-best-of-{seeds}"
                results.append(self._result(name, count, 0, split, METHODS[methods[-1]][1]))
        return results

    def _check(self, methods: Sequence[str], best_split: bool) -> None:
        check_scorable(self.test, novel=self.novel)
        if varied := sorted(self.recipe.to_json(defaults=False).keys() & _VARIED):
            log.warning("A study sets %s itself, so the recipe's values are not used.", ", ".join(varied))
        if self.recipe.validates_on_rest:
            raise FsodError("A study validates all its splits on the same images. Give their labels to --val.")
        if best_split and not self.validation:
            raise FsodError("--best-split chooses shots on validation data, never on the test set. Give --val DATA.")
        if best_split and methods[-1] == "exhaustive":
            raise FsodError("A best split mixes images, and would not stay exhaustive. Put another method last.")
        compare_classes(self.train.names, self.test)
        if self.validation and (shared := shared_images(self.test, self.validation.samples)):
            raise FsodError(
                f"--val is the test set, {self.test.source}, or holds some of it, such as {shared[0].path.name}. "
                "Give other images to choose on."
            )
        count_seen(self.test, self.train, self.train.source)
        for method in methods:
            plan(self.train, self.validation, self.out / "runs" / "-", self._recipe(METHODS[method][1]), None, False)
        recipe = self._recipe({})
        if {"pseudo", "completed"} & set(methods):
            from .teaching.outside import check_teachers

            check_teachers(
                recipe.model_copy(update={"negatives": "pseudo"}), self.train, self.device, self.open_teacher
            )

        files = {"train": self.train, "test": self.test, "val": self.validation}
        identity = {
            "format_version": FORMAT_VERSION,
            "data": {name: dataset.fingerprint() for name, dataset in files.items() if dataset},
            "novel": list(self.novel),
            "settings": recipe.to_json(defaults=False),
            "weights": [_content(name) for name in (recipe.weights, recipe.class_vectors, *recipe.teachers)],
        }
        path = self.out / MANIFEST
        if path.is_file():
            stored = _read(path)
            stored["settings"] = current_settings(stored.get("settings", {}))
            changed = [key for key in identity if stored.get(key) != identity[key]]
            if changed and any(map(is_run, self.out.glob("runs/*"))):
                raise FsodError(f"{self.out} holds a study with other {changed[0]}. Choose another --out.")
        elif any(self.out.glob("[!.]*")):
            raise FsodError(f"{self.out} is not empty, and is not a study. Choose another --out.")
        write_text(path, json.dumps(identity, indent=2))

    def _recipe(self, own: Mapping[str, Any]) -> Recipe:
        left_out = _VARIED | ({"class_vectors", "prompts"} if "classifier" in own else set())
        return self.recipe.changed(**dict.fromkeys(left_out) | dict(own))

    def _folder(self, method: str, shots: int, seed: int) -> Path:
        return self.out / "runs" / (f"{method}-{shots}shots-seed{seed}" if shots else method)

    def _result(self, method: str, shots: int, seed: int, split: Dataset, settings: Mapping[str, Any]) -> Result:
        from .launch import finetune

        folder = self._folder(method, shots, seed)
        done = self._on_main(lambda: is_run(folder))
        log.info("%s: %s", folder.name, "done before" if done else "training")
        if not done:
            recipe = self._recipe({**settings, "seed": seed})
            job = plan(split, self.validation, folder, recipe, self.device, False, self.devices)
            if copies := shared_images(replace(split, samples=job.unlabelled), self.test.samples):
                log.warning("%d of the unlabelled images are test images, so they are left out.", len(copies))
            unlabelled = tuple(one for one in job.unlabelled if one not in copies)
            finetune(replace(job, unlabelled=unlabelled, new_timer=self.new_timer, open_teacher=self.open_teacher))
        return Result(method, shots, seed, self._scored(folder, self.test, "test"))

    def _scored(self, folder: Path, dataset: Dataset, role: str) -> Metrics:
        from ..runs import open_run

        def read_or_score() -> Metrics:
            path = folder / f"{role}.json"
            if path.is_file() and (stored := _stored_scores(path)):
                return stored
            with open_run(folder, self.device, cached=True) as detector:
                metrics = evaluate(detector, dataset, novel=self.novel if role == "test" else ())
            figures = metrics.to_json()
            document = {"format_version": FORMAT_VERSION, "metrics": figures, "checksum": checksum_of(figures)}
            write_text(path, json.dumps(document))
            return metrics

        return self._on_main(read_or_score)

    def _on_main(self, work: Callable[[], R]) -> R:
        """Under torchrun all the processes train, and the first alone looks after the study's folder."""
        if not under_torchrun():
            return work()
        from .fitting.comm import joined

        with joined(self.device, self.devices) as (comm, _):
            return comm.on_main(work)

    def _best_split(self, method: str, shots: int, seeds: int, validation: Dataset) -> Dataset:
        splits = [draw_split(self.train, shots, seed, METHODS[method][0], backgrounds=False) for seed in range(seeds)]
        drawn = tuple(sample for split in splits for sample in split.samples)
        validation = without_trained(validation, replace(self.train, samples=drawn))
        scores = [self._scored(self._folder(method, shots, seed), validation, "val").per_class for seed in range(seeds)]
        best = [max(range(seeds), key=lambda seed: scores[seed].get(name) or 0) for name in self.train.names]
        return merge_splits([splits[seed] for seed in best])


def _content(name: str | None) -> str | None:
    """A hash of the file or the run of that name, if it is one."""
    path = Path(name or "")
    return read_manifest(path).tensors_sha256 if name and is_run(path) else sha256_of(path) if path.is_file() else None


def _stored_scores(path: Path) -> Metrics | None:
    """An earlier release's have no checksum."""
    with suppress(FsodError, KeyError, TypeError):
        stored = _read(path)
        if stored.get("checksum") in (None, checksum_of(stored["metrics"])):
            return Metrics(**stored["metrics"])
    log.warning("%s is damaged, or from a later release, so its run is scored again.", path)
    return None


def _read(path: Path) -> dict[str, Any]:
    stored = load_json(path)
    check_format_version(stored, FORMAT_VERSION, path)
    return stored
