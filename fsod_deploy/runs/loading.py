"""A stored run's tensors, and the network that they make with the base weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import FsodError
from ..files import cache_root, sha256_of
from ..models import DINOV2, NetworkSpec, build_network
from .collecting import no_full_collections
from .manifest import MANIFEST, TENSORS, Manifest, SecondStageRecord, damaged
from .migrations import current_tensors

if TYPE_CHECKING:
    from torch import Tensor

    from ..models import Head, Network

LOOK_PREFIX = "second_look."  # what the names of its tensors begin with
ADDED_PREFIX = "added."  # likewise: "added.0.head.NAME" is of the first head that was added


def check_tensors(path: Path, manifest: Manifest) -> None:
    if not (path / TENSORS).is_file() or sha256_of(path / TENSORS) != manifest.tensors_sha256:
        raise damaged(path / TENSORS, "it is missing, or not the file that was written")


def read_tensors(path: Path, manifest: Manifest) -> dict[str, "Tensor"]:
    from safetensors.torch import load

    check_tensors(path, manifest)
    return current_tensors(load((path / TENSORS).read_bytes()))


def latest_tensors(path: Path, manifest: Manifest) -> dict[str, "Tensor"]:
    """Of the trunk and of the head that was added last, which has a row for every class."""
    tensors = read_tensors(path, manifest)
    return tensors | _taken(tensors, f"{ADDED_PREFIX}{len(manifest.added_heads) - 1}.")


def _taken(tensors: dict[str, "Tensor"], prefix: str) -> dict[str, "Tensor"]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def build_base(path: Path, manifest: Manifest, spec: NetworkSpec, seed: int = 0) -> "Network":
    """A network with the very weights that the run started from."""
    base = manifest.base
    places = [base.source]
    if base.relative is not None:
        shelf = cache_root() / "weights" / Path(base.source).name
        wanted = dict.fromkeys(place.resolve() for place in (Path(base.source), path / base.relative, shelf))
        places = [str(place) for place in wanted if place.exists()]
        if not places:
            raise FsodError(
                f"{path} was trained from {base.source}, which is gone. Put it back, or copy it to {shelf}."
            )
    for place in places:
        network = build_network(spec, place, seed)
        if network.base.sha256 == base.sha256 or (base.tensors_key and network.base.tensors_key == base.tensors_key):
            return network
    raise FsodError(
        f"{path} was trained from weights with SHA-256 {base.sha256[:16]}..., and {places[0]} now holds others. "
        "Put the original weights back, or fine-tune again."
    )


@no_full_collections()
def load_network(path: Path, manifest: Manifest) -> "Network":
    """As it detects: with its adapters folded in, with its second stage, and with the heads that were added."""
    from ..models import JoinedHead, fold_adapters

    tensors = read_tensors(path, manifest)
    trained = _taken(tensors, LOOK_PREFIX)
    added = [_taken(tensors, f"{ADDED_PREFIX}{number}.") for number in range(len(manifest.added_heads))]
    count = manifest.network.num_classes - sum(head.classes for head in manifest.added_heads)
    network = _loaded(path, manifest, count, tensors)
    if look := manifest.second_look:
        with _fitting(path):
            network.head = _with_second_stage(path, network, look, trained)
    for record, own in zip(manifest.added_heads, added, strict=True):
        head = _loaded(path, manifest, count + record.classes, tensors | own).head
        network.head = JoinedHead(network.head, head, count, record.candidates, record.gains)
        count += record.classes
    network.spec = replace(network.spec, num_classes=count)
    network.canvas = replace(network.canvas, levels=manifest.canvas.levels)
    fold_adapters(network)
    return network


def _loaded(path: Path, manifest: Manifest, num_classes: int, tensors: dict[str, "Tensor"]) -> "Network":
    from ..models import adapter_parameters

    network = build_base(path, manifest, replace(manifest.network, num_classes=num_classes))
    if missing := (network.task_tensors() | adapter_parameters(network).keys()) - tensors.keys():
        raise damaged(path / TENSORS, f"it lacks {min(missing)}")
    with _fitting(path):
        network.load_state_dict(network.state_dict() | tensors)
    return network


@contextmanager
def _fitting(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise damaged(path / MANIFEST, f"its network does not fit {TENSORS}") from None


def _with_second_stage(
    path: Path, network: "Network", record: SecondStageRecord, tensors: dict[str, "Tensor"]
) -> "Head":
    from ..models import RescoringHead, SecondStage, Trust

    shelf = cache_root() / "weights" / Path(record.encoder or DINOV2.name).name
    folder = record.encoder
    remedy = f"{path} needs it for its second stage: put a copy of {DINOV2.name} at {shelf}."
    stage = SecondStage(network.spec.num_classes, folder, remedy, record.patches, record.margin)
    if stage.encoder_key != record.encoder_key:
        raise FsodError(
            f"{path} was trained with another crop encoder than {folder or DINOV2.name}. Put that one back."
        )
    if "classifier.weight" not in tensors:
        raise damaged(path / TENSORS, "it lacks the second stage")
    stage.load_state_dict(stage.state_dict() | tensors)
    trust = Trust(record.weight, record.naming, record.refinement)
    return RescoringHead(network.head, stage, record.boxes, record.score_step, trust)
