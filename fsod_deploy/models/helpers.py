"""The pretrained models that belong to no family. Importing this file loads no torch."""

from collections.abc import Iterator

from .family import Download
from .hub import HubModel

DINOV2 = HubModel("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")


def helper_downloads() -> Iterator[Download]:
    offline = f"pass a copy of {DINOV2.name} with --crop-encoder, or train with --negatives pseudo"
    yield Download("DINOv2, which completes labels", bool(DINOV2.cached_file("model.safetensors")), offline)
