"""One export, from a run to a task in a model repository."""

from dataclasses import asdict, dataclass, replace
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
from .graphs import OPSET, GraphWriter
from .parity import OWN_IMAGES, check_parity
from .repository.writer import stage_task
from .request import Request

# Raise this when the same trunk exports to another graph, so that repositories do not reuse the old one.
_GRAPH_REVISION = 2
_CALIBRATION_IMAGES = 12


@dataclass(frozen=True)
class Exported:
    path: Path
    record: TaskRecord
    parity: dict[str, Any]


def export_run(request: Request, device: str | None) -> Exported:
    manifest, place = request.manifest, choose_device(device)
    if request.proposals:
        manifest = manifest.model_copy(update={"network": replace(manifest.network, proposals=request.proposals)})
    images, calibration = _images(request)
    network = load_network(request.run, manifest)
    graphs = GraphWriter(network, manifest.candidates, request.precision, request.format, calibration)
    kind = f"int8 {request.format}" if request.precision == "int8" else request.precision  # their graphs differ
    with stage_task(
        request.repository,
        name=request.name,
        model=manifest.network.model,
        format=request.format,
        precision=request.precision,
        canvas=manifest.canvas,
        decoding=manifest.decoding,
        max_batch=request.max_batch,
        trunk_key=f"{trunk_key(network, training=False)} {kind} {_GRAPH_REVISION}",
        former_trunk_keys=[f"{first_trunk_key(network)} {kind} 2"],
        write_trunk=graphs.write_trunk,
        write_head=graphs.write_head,
        gpu=place.index,
    ) as task:
        with task.open(device if request.format == "onnx" or place.type == "cuda" else None) as exported:
            if request.precision == "fp16" and exported.device == "cpu":
                log.warning("FP16 is for GPUs. On this CPU it is slower than FP32, and is checked by emulation.")
            if request.precision == "int8" and request.format == "onnx" and exported.device == "cuda":
                log.warning("INT8 in --format onnx is for CPUs. On a GPU, use --precision fp16 or --format tensorrt.")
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
        return Exported(request.repository / request.name, task.record, parity)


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
