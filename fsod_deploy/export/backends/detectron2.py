"""`--format detectron2`: a Detic run as a checkpoint in the official layout."""

from pathlib import Path

from ...errors import FsodError
from ...files import staged
from ...models import family_of
from ...runs import load_network, read_manifest


def export_checkpoint(run: Path, out: Path, name: str | None, precision: str, check: object) -> Path:
    """Make the folder `out`/`name`, whole or not at all."""
    manifest = read_manifest(run)
    name = run.resolve().name if name is None else name
    if not (write := family_of(manifest.network.model).write_detectron2):
        raise FsodError(f"--format detectron2 is for Detic, and {run} is {manifest.network.model}. Use onnx.")
    if manifest.network.classifier == "linear":
        raise FsodError(f"{run} has a bias per class, which Detic's layout cannot hold. Use --classifier cosine.")
    if precision != "fp32" or check:
        raise FsodError("--format detectron2 writes the run's own FP32 tensors. Leave out --precision and --check.")
    if name in ("", "..") or Path(name).name != name:
        raise FsodError(f"{name!r} cannot be a folder's name. Choose another --name.")
    if (out / name).exists():
        raise FsodError(f"{out / name} exists, and will not be replaced. Choose another --out or --name.")

    network = load_network(run, manifest)
    with staged(out / name) as folder:
        folder.mkdir()
        write(network, manifest.decoding.classes, folder)
    return out / name
