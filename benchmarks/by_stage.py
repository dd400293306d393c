"""JPEG to boxes with generated weights: latency and throughput by stage, in process and served.

It uses the GPU if there is one, in FP16, and downloads nothing. What cannot run here is skipped, with the reason.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

import click
import numpy as np
import torch
from _common import in_turns, stand_in, without_gate

import fsod_deploy as fd
from fsod_deploy.data import generated_images
from fsod_deploy.data.synthetic.workbench import draw_workbench
from fsod_deploy.export.backends.plan_builder import require_tensorrt
from fsod_deploy.runs import read_manifest
from fsod_deploy.runtime import GpuDecoder, check_onnx_gpu, gpu_decoder_here, preprocess, processor_name
from fsod_deploy.serving.server.installation import find_triton

_CLASSES = 3  # of the drawn images
_STAGES = "decode", "trunk", "head", "postprocess", "queue", "transfer"
_CALLERS = 8


def detic(folder: Path, small: bool) -> dict[str, Any]:
    return stand_in("detic-r18" if small else "detic-swin-b", folder, _CLASSES) | ({"size": "256x256"} if small else {})


def owl(folder: Path, small: bool) -> dict[str, Any]:
    import transformers

    config = transformers.OwlViTConfig(vision_config={"image_size": 192, "num_hidden_layers": 1} if small else {})
    model = transformers.OwlViTForObjectDetection(config)
    for parameter in (*model.box_head.parameters(), *model.class_head.parameters()):
        torch.nn.init.normal_(parameter, std=0.02)  # its own start saturates every box and score
    model.save_pretrained(folder / "owl")
    np.save(folder / "vectors.npy", torch.randn(_CLASSES, config.projection_dim).numpy())
    return {"model": "owlvit-b32", "weights": folder / "owl", "class_vectors": folder / "vectors.npy"}


def student(folder: Path, small: bool) -> dict[str, Any]:
    import timm
    from safetensors.torch import save_model

    save_model(timm.create_model("mobilenetv4_conv_small"), str(folder / "model.safetensors"))
    return {"model": "student-mobile-c4", "weights": folder, "size": "128x160" if small else "256x352"}


_MODELS = {"detic": detic, "owl": owl, "student": student}


def can(title: str, *needs: Callable[[], object]) -> bool:
    """Only what a part `needs` may be missing: any later error ends the benchmark."""
    try:
        for need in needs:
            need()
    except fd.FsodError as error:
        click.echo(f"{title} is skipped. {error}")
        return False
    return True


def show(title: str, detector: fd.Detector, requests: int, loaded: bool) -> None:
    shapes = [(1, 1), *[(1, _CALLERS), (detector.max_batch or _CALLERS, 2)] * loaded]
    for batch, callers in shapes:
        (run,) = fd.benchmark(detector, batch=batch, concurrency=callers, requests=max(requests, callers)).runs
        stages = "".join(f"{run.stages_ms[stage]:12.2f}" if stage in run.stages_ms else f"{'':12}" for stage in _STAGES)
        where = f"{title}, {detector.precision} on {detector.device}"
        click.echo(f"{where:38}{batch:6}{callers:8}{run.p50_ms:10.2f}{run.images_per_s:10.1f}{stages}")


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(list(_MODELS)))
@click.option("--small", is_flag=True, help="A small network of that family, to rehearse.")
@click.option("--requests", default=100, help="For each row.")
@click.option("--loaded/--alone", default=True, help="Whether to measure batches and several callers too.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the run and its exports here, and reuse them.")
def main(model: str, small: bool, requests: int, loaded: bool, keep: Path | None) -> None:
    gpu = torch.cuda.is_available()
    device, precision = ("cuda", "fp16") if gpu else ("cpu", "fp32")
    with ExitStack() as stack:
        folder = keep or Path(stack.enter_context(TemporaryDirectory()))
        if not (run := folder / "run").exists():
            torch.manual_seed(0)
            drawn = draw_workbench(folder, "train", 6, seed=0)
            fd.finetune(drawn, run, steps=0, **_MODELS[model](folder, small))
        manifest = read_manifest(run)
        canvas, machine = manifest.canvas, torch.cuda.get_device_name() if gpu else processor_name()
        click.echo(f"\n{manifest.network.model} at {canvas.height}x{canvas.width}, on {machine}. Times are in ms.")
        if gpu_decoder_here(None):
            on_cpu, on_gpu = partial(preprocess, canvas=canvas), GpuDecoder(canvas, 0).decode
            in_turns({"to decode on the CPU": on_cpu, "to decode with DALI": on_gpu}, generated_images())
        else:
            click.echo("Decoding on the GPU is skipped. It needs a GPU and the extra `dali`.")

        def exported(format: str) -> Path:
            if not (folder / format).exists():
                with without_gate():
                    fd.export(run, folder / format, format=format, precision=precision, device=device)
            return folder / format

        def time(title: str, target: Path | str, **options: Any) -> None:
            with fd.load(target, **options) as detector:
                show(title, detector, requests, loaded)

        titles = "".join(f"{stage:>12}" for stage in _STAGES)
        click.echo(f"{'':38}{'Batch':>6}{'Callers':>8}{'Median':>10}{'Images/s':>10}{titles}")
        time("PyTorch", run, device=device, precision=precision)
        onnx_runtime = [partial(check_onnx_gpu, None)] * gpu
        if can("ONNX Runtime", *onnx_runtime):
            time("ONNX Runtime", exported("onnx"), device=device)
        if can("Serving", *onnx_runtime, find_triton):
            with fd.serve(exported("onnx"), device=device) as server:
                time("Served over gRPC", server.grpc_url)
                with urlopen(server.metrics_url) as metrics:
                    counted = re.findall(r"^fsod_(?:replayed|gpu_decoded).*", metrics.read().decode(), re.MULTILINE)
                click.echo("\n".join(counted) or "The server replayed no CUDA graph, and decoded nothing on a GPU.")
        if can("TensorRT", require_tensorrt):  # last, as its build may use up the time
            time("TensorRT", exported("tensorrt"))


if __name__ == "__main__":
    main()
