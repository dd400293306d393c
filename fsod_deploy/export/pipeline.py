"""One export, from a run to a task in a model repository."""

import shlex
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import ImageSource, generated_images, read_dataset
from ..errors import FsodError
from ..evaluation import detect_all, score
from ..models import choose_device, first_trunk_key, trunk_key
from ..progress import log
from ..runs import SPLIT, TorchDetector, load_network
from ..runtime import TaskRecord
from ..version import __version__
from .backends.interface import Exported, TritonBackend
from .graphs import OPSET, GraphWriter
from .parity import OWN_IMAGES, check_parity
from .repository.writer import stage_task
from .request import Request, max_batch_for

# Raise this when the same trunk exports to another graph, so that repositories do not reuse the old one.
_GRAPH_REVISION = 2
_CALIBRATION_IMAGES = 12


def export_task(request: Request, backend: TritonBackend) -> Exported:
    manifest, place = request.manifest, choose_device(request.device)
    if request.proposals:
        manifest = manifest.model_copy(
            update={"network": manifest.network.with_settings({"proposals": request.proposals})}
        )
    images, calibration = _images(request)
    network = load_network(request.run, manifest)
    graphs = GraphWriter(network, manifest.candidates, request.precision, backend.name, calibration)
    kind = f"int8 {backend.name}" if request.precision == "int8" else request.precision  # their graphs differ
    with stage_task(
        request.out,
        name=request.name,
        model=manifest.network.model,
        format=backend.name,
        precision=request.precision,
        canvas=manifest.canvas,
        decoding=manifest.decoding,
        max_batch=max_batch_for(network.trunk.attention_elements(), request.max_batch, compiled=backend.name != "onnx"),
        trunk_key=f"{trunk_key(network, training=False)} {kind} {_GRAPH_REVISION}",
        former_trunk_keys=[f"{first_trunk_key(network)} {kind} 2"],
        write_trunk=graphs.write_trunk,
        write_head=graphs.write_head,
        device=request.device,
    ) as task:
        with task.open() as exported:
            if backend.fast_on.get(request.precision, exported.device) != exported.device:
                meant = "CPUs" if exported.device == "cuda" else "GPUs"
                log.warning(
                    "%s in --format %s is for %s, and is slow here.", request.precision.upper(), backend.name, meant
                )
            run = TorchDetector(network.to(place), manifest.decoding, manifest.candidates)
            parity = check_parity(run, exported, images, request.check) | _cost_of_proposals(request, place)
        task.commit(
            {
                "run": {"name": request.run.resolve().name, "tensors_sha256": manifest.tensors_sha256},
                "network": asdict(manifest.network),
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
    if "ap_with_all_proposals" in parity:
        lines.append(f"With all its proposals, the run's AP is {parity['ap_with_all_proposals']:.2f}.")
    lines.append(f"Wrote {path}, version {record.version}. Next: fsod-deploy serve {shlex.quote(str(repository))}")
    figures = record.model_dump(include={"name", "version", "model", "format", "precision"}) | {"parity": parity}
    return Exported(path, figures, "\n".join(lines))


def _images(request: Request) -> tuple[list[ImageSource], list[ImageSource]]:
    """Those to check parity on, and those to calibrate INT8 on: others, as long as there are enough."""
    try:
        samples = read_dataset(request.run / SPLIT, need_images=False).samples
    except FsodError:
        samples = ()
    own: list[ImageSource] = [sample.path for sample in samples if sample.path.is_file()]
    given: list[ImageSource] = [sample.path for sample in request.check.samples] if request.check else []
    if not own and not given:
        log.warning("The run's own images are not here, so generated ones stand in. See --check.")
        own = list(generated_images(OWN_IMAGES))
    checked = given or _spread(own, min(max(len(own), 3), OWN_IMAGES))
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
