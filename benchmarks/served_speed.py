"""JPEG to boxes on the CPU: an owlvit-b32 run on Triton, against transformers in FP32. They take turns."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import torch
from _common import Targets, data_option, fsod_deploy, in_turns, jpegs, run_argument
from PIL import Image
from transformers import AutoProcessor, OwlViTForObjectDetection

from fsod_deploy import load
from fsod_deploy.serving.server.triton import Server

_MODEL = "google/owlvit-base-patch32"


def transformers_detector(classes: tuple[str, ...]) -> Callable[[bytes], object]:
    """As the model's card uses it."""
    processor, model = AutoProcessor.from_pretrained(_MODEL), OwlViTForObjectDetection.from_pretrained(_MODEL)
    prompts = [[f"a photo of a {name}" for name in classes]]

    @torch.inference_mode()
    def detect(jpeg: bytes) -> object:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        outputs = model(**processor(text=prompts, images=image, return_tensors="pt"))
        return processor.post_process_grounded_object_detection(outputs, target_sizes=[image.size[::-1]])

    return detect


def resized(jpeg: bytes, width: int) -> bytes:
    """At 4:3. Noise makes it as heavy as a camera's file of that size."""
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)).resize((width, width * 3 // 4)), np.float32)
    noisy = pixels + 4 * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    file = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


@click.command(help=__doc__)
@run_argument
@data_option
@click.option("--rounds", default=20)
def main(run: Path, data: Path, rounds: int) -> None:
    images = jpegs(data / "street" / "images", rounds)
    small, large = resized(images[0], 800), resized(images[0], 4000)
    click.echo(f"The 12-megapixel JPEG has {len(large) / 1e6:.1f} MB.")
    with TemporaryDirectory() as repository, ExitStack() as stack:
        precisions = ("fp32", "int8")
        for precision in precisions:
            fsod_deploy("export", run, "--out", repository, "--name", precision, "--precision", precision)
        server = stack.enter_context(Server(repository, http_port=0, grpc_port=0, metrics_port=0, device="cpu"))
        detectors = {
            f"{name} {how}": stack.enter_context(load(f"{place}/{name}", device="cpu"))
            for name in precisions
            for how, place in (("served", server.grpc_url), ("in process", repository))
        }
        contenders = {"transformers": transformers_detector(detectors["fp32 served"].classes)}
        contenders |= {name: detector.predict for name, detector in detectors.items()}
        contenders["int8 served, 800 pixels"] = lambda _: detectors["int8 served"].predict(small)
        contenders["int8 served, 12 megapixels"] = lambda _: detectors["int8 served"].predict(large)
        ms = in_turns(contenders, images)

    targets = Targets()
    for name, least in zip(precisions, (1.5, 3), strict=True):
        targets.at_least(f"{name}, times as fast as transformers", ms["transformers"] / ms[f"{name} served"], least)
        targets.at_most(f"{name}, served against in process", ms[f"{name} served"] / ms[f"{name} in process"], 1.08)
    targets.at_most(
        "12 megapixels against 800 pixels", ms["int8 served, 12 megapixels"] / ms["int8 served, 800 pixels"], 1.25
    )
    targets.finish()


if __name__ == "__main__":
    main()
