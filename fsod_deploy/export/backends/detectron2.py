"""`--format detectron2`: a Detic run as a checkpoint in the official layout."""

from pathlib import Path
from typing import cast

from ...errors import FsodError
from ...files import staged
from ...models import FAMILIES
from ...runs import load_network, read_manifest


def export_checkpoint(run: Path, out: Path, name: str | None, precision: str, check: Path | None) -> Path:
    """Make the folder `out`/`name`, whole or not at all."""
    manifest = read_manifest(run)
    name = run.resolve().name if name is None else name
    if FAMILIES[manifest.network.model] != "detic":
        raise FsodError(f"--format detectron2 is for Detic, and {run} is {manifest.network.model}. Use onnx.")
    if manifest.network.classifier == "linear":
        raise FsodError(f"{run} has a bias per class, which Detic's layout cannot hold. Use --classifier cosine.")
    if precision != "fp32" or check:
        raise FsodError("--format detectron2 writes the run's own FP32 tensors. Leave out --precision and --check.")
    if name in ("", "..") or Path(name).name != name:
        raise FsodError(f"{name!r} cannot be a folder's name. Choose another --name.")
    if (out / name).exists():
        raise FsodError(f"{out / name} exists, and will not be replaced. Choose another --out or --name.")
    from ...models import Detic, write_official

    network = cast(Detic, load_network(run, manifest))
    with staged(out / name) as folder:
        folder.mkdir()
        write_official(network, manifest.decoding.classes, folder)
    return out / name
