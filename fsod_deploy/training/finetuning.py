"""One fine-tuning, from labels to a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, count
from pathlib import Path
from typing import Any

import torch

from ..data import Sample, count_seen, listed
from ..errors import FsodError
from ..evaluation import Measured, Training, choose_thresholds, diagnose, read_shots, score, write_report
from ..models import FAMILIES, choose_device
from ..progress import log, track
from ..runs import REPORT, FeatureCache, Run, TorchDetector, is_run, write_run
from ..runtime import Decoding, Detections
from .augmentation import fixed_views, render, with_fitting_crop
from .checkpoints import Checkpoints
from .initialisation import choose_prompts, starting_network
from .job import Job
from .loop import Diverged, Trainer
from .losses import CachedLossComputer, LiveLossComputer, LossComputer
from .negatives.assignment import assign_negatives, class_masks
from .negatives.teachers import OWN_TEACHERS, outside_teacher
from .prefetching import prefetch
from .recipe import DEFAULT_THRESHOLDS, make_recipe
from .selection import ZERO_SHOT, Selection, held_out_images, subset, train_and_select

# Below this share of labelled boxes with a proposal, no head can do well on the frozen trunk.
LOW_RECALL = 0.4


def finetune(job: Job) -> Run:
    with torch.enable_grad():  # whatever the calling program has set
        return _Finetuning(job).run()


class _Finetuning:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recipe = recipe = job.recipe
        # Only `naive` vouches for a plain file. Otherwise an image is scored on its labelled and declared classes.
        self._shots = replace(job.shots, federated=job.shots.federated or recipe.negatives != "naive")
        device = choose_device(job.device)
        self._teachers = {
            name: outside_teacher(name, job.shots, device.type)
            for name in (recipe.teachers if recipe.negatives == "pseudo" else ())
            if name not in OWN_TEACHERS
        }
        if "teachers" in job.settings and recipe.negatives != "pseudo":
            log.warning("Only --negatives pseudo asks a teacher, so %s is not used.", listed(recipe.teachers))
        boxes = sum(job.shots.box_counts())
        log.info("%d classes, with %d boxes in %d images.", len(job.shots.names), boxes, len(job.shots.samples))
        log.info("Loading %s on the %s.", recipe.model, "GPU" if device.type == "cuda" else "CPU")
        self._device = device
        self._load()
        self._threshold = DEFAULT_THRESHOLDS[FAMILIES[recipe.model]] if recipe.threshold is None else recipe.threshold
        earlier = self._start.thresholds if recipe.threshold is None else {}
        self._decoding = Decoding(
            classes=job.shots.names,
            thresholds=tuple(earlier.get(name, self._threshold) for name in job.shots.names),
            floor=self._network.score_floor,
            nms_iou=recipe.nms_iou,
            max_detections=recipe.max_detections,
        )
        self._checkpoints = Checkpoints(job.out)
        self._metrics: dict[str, Any] = {"steps": 0, "trained": []}
        self._negatives: dict[str, Any] = {"method": None, "teachers": {}, "images": []}
        self._measured: Measured | None = None

    def _load(self) -> None:
        self._start = starting_network(self._recipe, self._shots)
        self._network = self._start.network.to(self._device)

    def run(self) -> Run:
        if not self._start.zero_shot and not self._recipe.steps:
            log.warning("This classifier starts from random values, so with --steps 0 its answers are random.")
        if self._recipe.steps:
            try:
                self._train()
            except Diverged as error:
                self._checkpoints.discard()
                names = (self._job.out.with_name(f"{self._job.out.name}-last-good-{number}") for number in count(1))
                rescue = next(path for path in names if not path.exists())
                self._metrics["steps"] = error.good_step
                self._write(rescue)
                raise FsodError(
                    f"{error} The last good state, of step {error.good_step}, is the run {rescue}."
                ) from None
        run = self._write(self._job.out)
        self._checkpoints.discard()
        if self._measured:
            training = Training(self._shots, run.metrics, self._negatives)
            write_report(run.path / REPORT, run.path.name, self._measured, run.metrics["thresholds"], training)
        return run

    def _train(self) -> None:
        cache = self._survey()
        self._recipe = with_fitting_crop(self._recipe, self._shots.samples, self._network.canvas)
        recipe, shots = self._recipe, self._shots
        if empty := [name for name, boxes in zip(shots.names, shots.box_counts(), strict=True) if not boxes]:
            fate = (
                "stay as they are: nothing is trained for or against them"
                if self._start.thresholds
                else "stay zero-shot: nothing is trained for or against them"
                if self._start.zero_shot
                else "cannot be learned"
            )
            log.warning("%s has no boxes of %s. Such classes %s.", shots.source, listed(empty), fate)

        lessons: LossComputer
        if recipe.trains_trunk:
            lessons = LiveLossComputer(self._network, shots, recipe)
        else:
            lessons = CachedLossComputer(self._network, shots, recipe, cache)
        trainer = Trainer(lessons, self._checkpoints)
        self._metrics["trained"] = list(recipe.parts)
        lessons.evidence, self._negatives = assign_negatives(shots, recipe, self._all_teachers(lessons, trainer))
        selection = train_and_select(trainer, shots, self._job.validation, recipe, self._detect, self._start.zero_shot)
        self._record(selection)

    def _survey(self) -> FeatureCache:
        """See the shots with the starting network: how deep to train, which prompts, and the head's statistics."""
        recipe, shots = self._recipe, self._shots
        cache = FeatureCache(self._network)
        self._detector = TorchDetector(self._network, self._decoding, recipe.candidates, cache)
        images = held_out_images(shots, recipe.seed)
        held_out = subset(shots, images)
        if not recipe.trains_trunk:
            recall = diagnose(self._detector, held_out, "Trunk features")[0].overall or 0
            self._metrics["proposal_recall"] = round(recall, 4)
            self._recipe = recipe = make_recipe(_depth_for(recall, self._job.settings))
            if recipe.trains_trunk:  # which has defaults of its own
                self._load()
                return self._survey()
            further = [view for row in images for view in fixed_views(row, shots.samples[row], recipe)[1:]]
            rendered = prefetch(lambda view: render(view, shots.samples[view.image], self._network.canvas), further)
            for image in track(rendered, "Trunk features of other views", len(further)):
                cache.features(image)

        measured = self._job.validation or held_out
        self._metrics["prompts"] = choose_prompts(
            self._start, shots.names, lambda: score(measured, self._frozen(measured.samples))
        )
        with torch.no_grad():
            self._network.head.calibrate(self._detector.features(sample.path)[0] for sample in held_out.samples)
        return cache

    def _all_teachers(self, lessons: LossComputer, trainer: Trainer) -> dict[str, Callable[[], list[Detections]]]:
        recipe, shots = self._recipe, self._shots

        def zero_shot() -> list[Detections]:
            trainer.apply(trainer.start)
            return self._frozen(shots.samples, "Asking the teacher")

        def naive() -> list[Detections]:
            lessons.evidence = class_masks(shots, "naive")
            states = trainer.fit(range(len(shots.samples)), recipe.steps, {recipe.steps}, "Training the teacher")
            trainer.apply(states[recipe.steps])
            return self._detect(shots.samples)

        wanted = list(recipe.teachers) if recipe.negatives == "pseudo" else []
        if "zero-shot" in wanted and not self._start.zero_shot:
            wanted.remove("zero-shot")
            log.warning(
                "A classifier that starts from random values is no zero-shot teacher%s. --teacher names another.",
                "" if wanted else ", so every unlabelled class is a negative, as with --negatives naive",
            )
        known = self._teachers | {"zero-shot": zero_shot, "naive": naive}
        return {name: known[name] for name in wanted}

    def _frozen(self, samples: Sequence[Sample], title: str | None = None) -> list[Detections]:
        """Detections from cached features, which are only right while the trunk is as it started."""
        return [self._detector.predict(sample.path, 0) for sample in (track(samples, title) if title else samples)]

    def _detect(self, samples: Sequence[Sample]) -> list[Detections]:
        if not self._recipe.trains_trunk:
            return self._frozen(samples)
        detector = TorchDetector(self._network, self._decoding, self._recipe.candidates)
        return [detector.predict(sample.path, 0) for sample in track(samples, "Scoring")]

    def _record(self, selection: Selection) -> None:
        recipe, chosen, metrics = self._recipe, selection.chosen, selection.metrics
        if recipe.threshold is None and selection.source != "training":
            found = choose_thresholds(selection.held_out, selection.detections, self._threshold)
            boxes = zip(selection.held_out.names, selection.held_out.box_counts(), strict=True)
            known = {name for name, some in boxes if some} | set(compress(self._shots.names, self._shots.box_counts()))
            # A class without any box is not trained, so the others say nothing of its scores.
            before = zip(self._decoding.classes, self._decoding.thresholds, strict=True)
            thresholds = tuple(found.get(name, old) if name in known else old for name, old in before)
            self._decoding = replace(self._decoding, thresholds=thresholds)
        if chosen == ZERO_SHOT:
            log.warning("No trained candidate beat zero-shot on held-out labels, so the run stays zero-shot.")
        elif ZERO_SHOT in metrics and metrics[chosen].ap < metrics[ZERO_SHOT].ap:
            log.warning("AP is lower than before training, but these labels cannot settle that. --val DATA can.")
        earlier = Path(recipe.weights or "")
        seen = count_seen(selection.held_out, read_shots(earlier), earlier) if recipe.weights and is_run(earlier) else 0
        self._measured = Measured(selection.held_out, selection.detections, metrics[chosen], selection.source, seen)
        self._metrics |= {
            "steps": 0 if chosen == ZERO_SHOT else chosen.stop(recipe.steps),
            "strength": chosen.strength,
            "measured_on": selection.source,
            "before": metrics[ZERO_SHOT].to_json() if ZERO_SHOT in metrics else None,
            "after": metrics[chosen].to_json(),
            "candidates": [
                {"steps": candidate.stop(recipe.steps), "strength": candidate.strength, "ap": result.ap}
                for candidate, result in metrics.items()
            ],
        }

    def _write(self, path: Path) -> Run:
        trained = {name for name, parameter in self._network.named_parameters() if parameter.requires_grad}
        decoding = self._decoding
        metrics = self._metrics | {"thresholds": dict(zip(decoding.classes, decoding.thresholds, strict=True))}
        documents = {"metrics": metrics, "negatives": self._negatives}
        changed = trained | self._start.inherited
        write_run(path, self._network, changed, self._recipe, decoding, self._job.shots, documents, self._job.overwrite)
        return Run(path, self._recipe.model, decoding.classes, metrics)


def _depth_for(recall: float, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings with `--train auto` decided. Without it, low recall is a warning."""
    finding = f"The frozen trunk's proposals cover {recall:.0%} of the labelled boxes"
    if make_recipe(settings).train != ("auto",):
        if recall < LOW_RECALL:
            log.warning("%s, and no head can find the rest. --train auto trains the trunk too.", finding)
        return settings
    if recall < LOW_RECALL:
        log.info("%s, under %.0f%%, so all parts are trained.", finding, 100 * LOW_RECALL)
        return {**settings, "train": "all"}
    log.info("%s, which is enough, so it stays frozen.", finding)
    return {key: value for key, value in settings.items() if key != "train"}
