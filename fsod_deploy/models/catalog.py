"""The names that `--model` accepts. Importing this file loads no network."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .interface import Network
    from .spec import NetworkSpec

DEFAULT_MODEL = "detic-swin-b"
FAMILIES = {
    "detic-swin-b": "detic",
    "detic-convnext-t": "detic",
    "detic-r50": "detic",
    "detic-r18": "detic",
    "owlvit-b32": "owl",
    "owlvit-b16": "owl",
    "owlv2-b16": "owl",
}
# The keys of `Network.parts`, so that a wrong name is refused before any weights load.
PARTS = {
    "detic": ("backbone", "rpn", "roi", "box", "projection", "classifier"),
    "owl": ("backbone", "last-blocks", "box", "projection", "classifier"),
}
TRUNK_PARTS = frozenset({"backbone", "last-blocks", "rpn"})


def build_network(spec: "NetworkSpec", weights: str | None) -> "Network":
    """A frozen network on the CPU. `weights` is a path, "imagenet", or "official" or None for the published ones."""
    network = import_module(f"{__package__}.{FAMILIES[spec.model]}.network").build(spec, weights)
    return network.eval().requires_grad_(False)
