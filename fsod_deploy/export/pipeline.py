"""One export, from a run to a task in a model repository."""

import copy
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data import ImageSource, generated_images, listed, read_dataset
from ..errors import FsodError, ParityError
from ..evaluation import detect_all, score
from ..models import Network, choose_device, first_trunk_key, trunk_key
from ..progress import log
from ..runs import SPLIT, Manifest, TorchDetector, check_record, load_network
from ..runtime import TaskRecord, list_tasks
from ..version import __version__
from .backends.interface import Exported, TritonBackend
from .graphs import OPSET, GraphWriter
from .parity import OWN_IMAGES, Inexact, check_parity
from .repository.writer import stage_task
from .request import Request, max_batch_for

# Raise this when the same trunk exports to another graph, so that repositories do not reuse the old one.
_GRAPH_REVISION = 2
_CALIBRATION_IMAGES, _INT8_IMAGES = 12, 12
_FLOATS = " in float: "


class _Attempt(NamedTuple):
    trunk_key: str
    floats: frozenset[str] = frozenset()  # the layers that INT8 leaves alone


@torch.inference_mode(False)  # INT8 takes gradients, whatever the calling program has set
def export_task(request: Request, backend: TritonBackend) -> Exported:
    """INT8 is tried with ever more layers in float, until it passes the gate."""
    manifest = request.manifest
    if request.proposals:
        manifest = manifest.model_copy(
            update={"network": manifest.network.with_settings({"proposals": request.proposals})}
        )
    images, calibration = _images(request)
    network = load_network(request.run, manifest)
    graphs = GraphWriter(network, manifest.candidates, request.precision, backend.name, calibration)
    kind = f"int8 {backend.name}" if request.precision == "int8" else request.precision  # their graphs differ
    key, former = (
        f"{trunk_key(network, training=False)} {kind} {_GRAPH_REVISION}",
        f"{first_trunk_key(network)} {kind} 2",
    )
    write = partial(_export, request, manifest, backend, network, graphs, images)
    if request.precision != "int8":
        return write(_Attempt(key), [former])
    tried, refusal = set(), None
    for attempt in _int8_attempts(request.out, graphs, key, former):
        if attempt in tried:
            continue
        if refusal:
            log.info("That is too far from the run. Trying again with %d layers in float.", len(attempt.floats))
        tried.add(attempt)
        try:
            return write(attempt, [])
        except Inexact as error:
            refusal = error
    raise ParityError(f"{refusal} Keeping the {len(attempt.floats)} worst layers in float was not enough.")


def _int8_attempts(repository: Path, graphs: GraphWriter, key: str, former: str) -> Iterator[_Attempt]:
    """First the trunks of these weights that the repository has, so that tasks share one. A key names its floats."""
    for task in list_tasks(repository):
        start, _, names = task.trunk_key.partition(_FLOATS)
        if start in (key, former):
            yield _Attempt(task.trunk_key, frozenset(names.split()))
    for floats in graphs.float_sets():
        names = " ".join(sorted(name for name in floats if name.startswith("trunk.")))
        yield _Attempt(key + (names and _FLOATS + names), floats)


def _export(
    request: Request,
    manifest: Manifest,
    backend: TritonBackend,
    network: Network,
    graphs: GraphWriter,
    images: Sequence[ImageSource],
    attempt: _Attempt,
    former_trunk_keys: Sequence[str],
) -> Exported:
    place, elements = choose_device(request.device), network.trunk.attention_elements()
    with stage_task(
        request.out,
        name=request.name,
        model=manifest.network.model,
        format=backend.name,
        precision=request.precision,
        canvas=manifest.canvas,
        decoding=manifest.decoding,
        max_batch=max_batch_for(elements, request.max_batch, compiled=backend.name != "onnx"),
        trunk_key=attempt.trunk_key,
        former_trunk_keys=former_trunk_keys,
        write_trunk=partial(graphs.write_trunk, floats=attempt.floats),
        write_head=partial(graphs.write_head, floats=attempt.floats),
        device=request.device,
    ) as task:
        with task.open() as exported:
            if backend.fast_on.get(request.precision, exported.device) != exported.device:
                meant = "CPUs" if exported.device == "cuda" else "GPUs"
                log.warning(
                    "%s in --format %s is for %s, and is slow here.", request.precision.upper(), backend.name, meant
                )
            # The graphs are written from a network on the CPU, and a further attempt may need it.
            placed = network if place.type == "cpu" else copy.deepcopy(network).to(place)
            run = TorchDetector(placed, manifest.decoding, manifest.candidates)
            parity = check_parity(run, exported, images, request.check) | _cost_of_proposals(request, place)
            parity |= {"float_layers": sorted(attempt.floats)} if request.precision == "int8" else {}
        task.commit(
            {
                "run": {"name": request.run.resolve().name, "tensors_sha256": manifest.tensors_sha256},
                "network": asdict(manifest.network),
                "former_classes": manifest.former_classes,
                "base_sha256": manifest.base.sha256,
                "opset": OPSET,
                "versions": {"fsod-deploy": __version__, "torch": version("torch"), "onnx": version("onnx")},
                "parity": parity,
            }
        )
    return exported_task(request.out, task.record, parity)


def exported_task(repository: Path, record: TaskRecord, parity: dict[str, Any]) -> Exported:
    path = repository / record.name
    lines = [
        f"Parity holds: {parity['matched']} of {parity['compared']} detections in {parity['images']} images match, "
        f"with scores within {parity['worst_score_error']:.1g}."
    ]
    if "run_ap" in parity:
        lines[0] += f" AP {parity['export_ap']:.2f}, and the run's is {parity['run_ap']:.2f}."
    if floats := parity.get("float_layers"):
        lines.append(f"In float, as INT8 harms them most: {listed(floats)}.")
    if "ap_with_all_proposals" in parity:
        lines.append(f"With all its proposals, the run's AP is {parity['ap_with_all_proposals']:.2f}.")
    lines.append(f"Wrote {path}, version {record.version}. Next: fsod-deploy serve {shlex.quote(str(repository))}")
    figures = record.model_dump(include={"name", "version", "model", "format", "precision"}) | {"parity": parity}
    return Exported(path, figures, "\n".join(lines))


def _images(request: Request) -> tuple[list[ImageSource], list[ImageSource]]:
    """Those to check parity on, and those to calibrate INT8 on: others, as long as there are enough."""
    check_record(request.run / SPLIT)
    try:
        samples = read_dataset(request.run / SPLIT, need_images=False).samples
    except FsodError:
        samples = ()
    own: list[ImageSource] = [sample.path for sample in samples if sample.path.is_file()]
    given: list[ImageSource] = [sample.path for sample in request.check.samples] if request.check else []
    if not own and not given:
        log.warning("The run's own images are not here, so generated ones stand in. See --check.")
        own = list(generated_images(OWN_IMAGES))
    # INT8's limits allow for chance, and a few images would pass or fail by it.
    most = (
        max(min(len(own) - _CALIBRATION_IMAGES, _INT8_IMAGES), OWN_IMAGES)
        if request.precision == "int8"
        else OWN_IMAGES
    )
    checked = given or _spread(own, min(max(len(own), 3), most))
    others = [image for image in own if image not in checked]
    spare = others if len(others) >= _CALIBRATION_IMAGES else own or given
    return checked, _spread(spare, min(len(spare), _CALIBRATION_IMAGES))


def _spread(images: list[ImageSource], count: int) -> list[ImageSource]:
    return [images[row] for row in np.linspace(0, len(images) - 1, count).round().astype(int)]


def _cost_of_proposals(request: Request, place: torch.device) -> dict[str, float]:
    """The gate compares like with like, so the run's AP with all its proposals is measured apart."""
    if request.proposals is None:
        return {}
    if request.check is None:
        log.warning("Fewer proposals may miss objects. --check DATA shows what they cost in AP.")
        return {}
    manifest = request.manifest
    full = TorchDetector(load_network(request.run, manifest).to(place), manifest.decoding, manifest.candidates)
    return {"ap_with_all_proposals": score(request.check, detect_all(full, request.check)).ap}
