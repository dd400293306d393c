"""The network that training starts from: base weights, an earlier run's tensors, and class vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ...data import Dataset, class_indices, listed
from ...errors import DownloadError, FsodError
from ...evaluation import Metrics
from ...models import FAMILIES, Network, NetworkSpec, build_network
from ...progress import log
from ...runs import Manifest, build_base, is_run, latest_tensors, read_manifest
from ..planning.growth import Growth
from ..settings import Recipe

# With about ten boxes, a smaller gain in one class's AP is more often luck than a better prompt.
_PROMPT_MARGIN = 2.0


@dataclass(frozen=True)
class Initialisation:
    network: Network
    inherited: frozenset[str]  # tensors that came from an earlier run
    zero_shot: bool  # whether it knows every class before any training
    # Per class, the phrases to choose among and their vectors [P, D]; the first is the one in use.
    prompts: dict[int, tuple[list[str], NDArray[np.float32]]]
    vectors: NDArray[np.float32] | None  # [C, D], as they are in use
    thresholds: dict[str, float]  # of the classes that an earlier run had learned
    overlapping: tuple[tuple[int, int], ...]  # the pairs of those that it knew to share objects


def starting_network(
    recipe: Recipe, dataset: Dataset, device: torch.device, growth: Growth | None = None
) -> Initialisation:
    vectors = None
    if recipe.class_vectors:
        rows = growth.given.names if growth else dataset.names
        order = [rows.index(name) if name in rows else 0 for name in dataset.names]  # kept rows are inherited below
        vectors = _read_vectors(Path(recipe.class_vectors), len(rows))[order]
    phrases = {class_indices(dataset, [name])[0]: list(some) for name, some in recipe.prompts.items()}
    path = Path(recipe.weights or "")
    earlier = read_manifest(path) if recipe.weights and is_run(path) else None
    spec = _spec(recipe, len(dataset.names), earlier)
    seed = recipe.seed
    network = build_base(path, earlier, spec, seed) if earlier else _base_network(spec, recipe.weights, seed)

    same_classifier = earlier and earlier.network.classifier == spec.classifier
    learned = earlier.decoding.classes if earlier and same_classifier else ()
    new = set(dataset.names) - set(learned)
    if lost := [name for name in learned if name not in dataset.names]:
        log.warning("The new run will not know %s from %s. --keep-classes keeps them.", listed(lost), path)
    if new and earlier and earlier.network.is_cut:
        log.warning("%s was cut to what its own classes need, so it may see less of %s.", path, listed(sorted(new)))
    has_text = spec.classifier == "text" and network.base.source != "imagenet"
    zero_shot = has_text or not new or bool(earlier and recipe.class_vectors)
    if recipe.steps and not zero_shot and {"auto", *recipe.family.classifier_parts}.isdisjoint(recipe.parts):
        raise FsodError(
            "This classifier starts from random values, so it has to be trained. Add classifier to --train."
        )
    prompts = {}
    if vectors is None and ((has_text and new) or phrases):
        vectors = network.encode_text([name.replace("_", " ") for name in dataset.names])
        for index, some in phrases.items():
            if dataset.names[index] not in new:
                raise FsodError(f"{path} already has a vector for {dataset.names[index]!r}. Remove its prompts.")
            each = np.concatenate([network.encode_text(some), vectors[index, None]])
            each /= np.linalg.norm(each, axis=1, keepdims=True)
            titles = [*some, dataset.names[index]]
            prompts[index] = [" + ".join(titles), *titles], np.concatenate([each.mean(axis=0)[None], each])
            vectors[index] = each.mean(axis=0)
    if vectors is not None:
        network.set_class_vectors(vectors)
    inherited = _inherit(network, path, earlier, dataset.names, learned) if earlier else frozenset()
    if earlier and recipe.class_vectors and vectors is not None and not growth:
        network.set_class_vectors(vectors)
    thresholds = dict(zip(learned, earlier.decoding.thresholds, strict=False)) if earlier else {}
    if earlier and earlier.second_look and not growth:
        log.warning("The second stage of %s is not carried over, nor are its thresholds.", path)
        thresholds = {}
    if earlier and earlier.added_heads and not growth:
        log.warning("%s has several heads. Only the last is carried over, so its earlier classes may change.", path)
    now = {index: dataset.names.index(name) for index, name in enumerate(learned) if name in dataset.names}
    pairs = [
        sorted((now[a], now[b])) for a, b in (earlier.decoding.overlapping if earlier else ()) if {a, b} <= now.keys()
    ]
    overlapping = tuple((first, second) for first, second in pairs)
    prompts = {} if earlier else prompts
    return Initialisation(network.to(device), inherited, zero_shot, prompts, vectors, thresholds, overlapping)


def choose_prompts(start: Initialisation, names: Sequence[str], measure: Callable[[], Metrics]) -> dict[str, str]:
    """Give each class the prompt with the best AP by `measure`. The mean of them all stays unless clearly beaten."""
    if not start.prompts or start.vectors is None:
        return {}
    scores: dict[int, list[float]] = {index: [] for index in start.prompts}
    vectors = start.vectors.copy()
    for turn in range(max(len(titles) for titles, _ in start.prompts.values())):
        tried = {index: each[turn] for index, (_, each) in start.prompts.items() if turn < len(each)}
        vectors[list(tried)] = list(tried.values())
        start.network.set_class_vectors(vectors)
        per_class = measure().per_class
        for index in tried:
            scores[index].append((per_class.get(names[index]) or 0) + (0 if turn else _PROMPT_MARGIN))
    chosen = {}
    for index, (titles, each) in start.prompts.items():
        best = int(np.argmax(scores[index]))
        vectors[index], chosen[names[index]] = each[best], titles[best]
        log.info("Prompt for %s: %s", names[index], titles[best])
    start.network.set_class_vectors(vectors)
    return chosen


def _base_network(spec: NetworkSpec, weights: str | None, seed: int) -> Network:
    try:
        network = build_network(spec, weights, seed)
    except DownloadError as error:
        cached = [
            one.name for family in FAMILIES for one in family.downloads() if one.cached and one.name in family.models
        ]
        if others := [name for name in cached if name != spec.model]:
            raise DownloadError(f"{error} Or use a model that is cached here: --model {others[0]}.") from None
        raise
    network.adopt_base_settings()
    return network


def _spec(recipe: Recipe, num_classes: int, earlier: Manifest | None) -> NetworkSpec:
    if earlier and earlier.network.model != recipe.model:
        raise FsodError(f"{recipe.weights} is a run of {earlier.network.model}, not {recipe.model}. Leave out --model.")
    spec = earlier.network if earlier else recipe.family.spec(recipe.model, num_classes)
    height, width = recipe.size or (spec.height, spec.width)
    spec = replace(spec, num_classes=num_classes, classifier=recipe.classifier, height=height, width=width)
    if recipe.adapts and not spec.adapter_rank:  # an earlier run's go on at their own rank
        spec = replace(spec, adapter_rank=recipe.adapter_rank)
    spec = spec.with_settings(recipe.family_settings)
    if earlier and (recipe.trains_trunk or _canvas_of(spec) != _canvas_of(earlier.network)):
        if (other := spec.for_another_trunk()) != spec:
            log.warning(
                "%s merges patches for speed. The new run has another trunk or size, and does not.", recipe.weights
            )
        return other
    return spec


def _canvas_of(spec: NetworkSpec) -> tuple[object, ...]:
    return spec.height, spec.width, spec.trunk_settings(training=False)


def _inherit(
    network: Network, path: Path, earlier: Manifest, names: Sequence[str], learned: Sequence[str]
) -> frozenset[str]:
    """Take over an earlier run's tensors. Rows that belong to a class follow its name."""
    tensors, own = latest_tensors(path, earlier), network.state_dict()
    rows = [index for index, name in enumerate(names) if name in learned]
    earlier_rows = [learned.index(names[index]) for index in rows]
    by_class = network.class_tensors()
    for name in tensors.keys() & own.keys():
        if name not in by_class:
            own[name].copy_(tensors[name])
        elif rows:
            own[name][rows] = tensors[name][earlier_rows]
    return frozenset(tensors.keys() & own.keys())


def _read_vectors(path: Path, num_classes: int) -> NDArray[np.float32]:
    try:
        with path.open("rb") as file:
            vectors = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise FsodError(f"--class-vectors {path} cannot be read ({error}). Give a file from numpy.save.") from None
    if vectors.ndim != 2 or len(vectors) != num_classes or vectors.dtype.kind not in "fiu":
        raise FsodError(
            f"{path} holds {vectors.dtype} of shape {vectors.shape}, and the data has {num_classes} classes. "
            "Give one row of numbers per class, in order of category id."
        )
    if (faulty := ~(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))).any():
        raise FsodError(f"Row {faulty.argmax()} of {path} is all zeros or not finite. Compute the vectors again.")
    return vectors.astype(np.float32)
