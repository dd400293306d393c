"""Drafts as a YOLO dataset, in the layout of Ultralytics."""

from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from .interface import Draft, Writer


def _write(folder: Path, classes: Sequence[str], drafts: Sequence[Draft]) -> None:
    # Quoted, or a reader of YAML 1.1 takes the class `no` for False. Ultralytics refuses a file without `val`.
    names = dict(enumerate(map(DoubleQuotedScalarString, classes)))
    YAML().dump({"train": "images", "val": "images", "names": names}, folder / "data.yaml")
    (folder / "classes.txt").write_text("".join(" ".join(name.splitlines()) + "\n" for name in classes), "utf-8")
    (folder / "labels").mkdir(exist_ok=True)
    for name, (height, width), rows, _ in drafts:
        lines = (
            f"{index} {(x1 + x2) / 2 / width:.8f} {(y1 + y2) / 2 / height:.8f} "
            f"{(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}\n"
            for index, _, (x1, y1, x2, y2) in rows
        )
        (folder / "labels" / name).with_suffix(".txt").write_text("".join(lines), "utf-8")


WRITER = Writer(
    _write,
    (
        "Give your tool images/, labels/, and the class names in data.yaml or classes.txt, of {folder}",
        "Correct the boxes, and save or export them as YOLO.",
        "Give finetune the folder or zip that holds the corrections.",
    ),
)
