"""Fine-tuning a detector, and comparing ways to."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import StrPath, optional_path

if TYPE_CHECKING:
    from ..runs import Run


def finetune(
    data: StrPath,
    out: StrPath,
    *,
    images: StrPath | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    devices: int | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "Run":
    """Fine-tune a detector on the labels in `data`, and store it as the run `out`.

    `settings` are recipe keys, such as `model="owlvit-b32"`, `shots=10` or `negatives="naive"`. They override the
    recipe file `config`, which overrides the model's defaults. `images` is the images' folder, if they are not
    beside `data`. `device` is "cpu" or "cuda", by default the GPU if there is one. An existing run is replaced only
    with `overwrite`.
    """
    from ..training import gather_settings, plan, read_data

    settings = gather_settings(optional_path(config), settings)
    job = plan(*read_data(Path(data), optional_path(images), settings), Path(out), settings, device, overwrite, devices)
    from ..training import finetune as train

    return train(job)
