"""How long a network would take when served on this machine, by a trial export."""

import copy
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import torch

from ..data import ImageSource
from ..errors import FsodError
from ..models import Network, fold_adapters
from ..progress import log
from ..runtime import Decoding, OnnxSession, check_onnx_gpu, postprocess, preprocess, processor_name, usable_cores
from ..scratch import temporary_folder
from .graphs import GraphWriter

_WARM_UP, _ROUNDS = 2, 9


def served_latency(
    network: Network, decoding: Decoding, candidates: int, images: Sequence[ImageSource]
) -> tuple[float, str]:
    """The median milliseconds from a file to its boxes, in the fastest precision of the network's device; and which."""
    device = next(network.parameters()).device
    try:
        if device.type == "cuda":
            check_onnx_gpu(device.index)
    except FsodError as error:
        log.warning("%s The candidates are timed on the CPU.", error)
        device = torch.device("cpu")
    precision, where = ("fp16", "this GPU") if device.type == "cuda" else ("int8", _cores())
    log.info("Timing a trial export in %s.", precision.upper())
    served = copy.deepcopy(network).cpu().requires_grad_(False)
    fold_adapters(served)
    with temporary_folder("timing") as folder:
        graphs = GraphWriter(served, candidates, precision, calibration=images[:2])
        floats = next(graphs.float_sets()) if precision == "int8" else frozenset()
        graphs.write_trunk(Path(folder, "trunk.onnx"), floats)
        graphs.write_head(Path(folder, "head.onnx"), floats)
        trunk, head = (OnnxSession(Path(folder, f"{name}.onnx"), str(device)) for name in ("trunk", "head"))
    seconds = []
    with closing(trunk), closing(head):
        for turn in range(_WARM_UP + _ROUNDS):
            start = time.perf_counter()
            image = preprocess(images[turn % len(images)], network.canvas)
            inputs = {"pixels": image.pixels[None], "size": np.array([image.size], np.int32)}
            with trunk.resident(inputs) as features:
                outputs = head.run(inputs | features)
            postprocess({name: array[0] for name, array in outputs.items()}, image.size, image.original, decoding)
            seconds.append(time.perf_counter() - start)
    return 1000 * median(seconds[_WARM_UP:]), f"{precision.upper()} on {where}"


def _cores() -> str:
    return f"{usable_cores()} core{'s' * (usable_cores() > 1)} of {processor_name()}"
