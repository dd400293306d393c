"""Drafts as "CVAT for images 1.1"."""

from collections.abc import Sequence
from pathlib import Path

from lxml.builder import E

from .interface import Draft, Writer
from .xml_writing import check_names, write_xml

DRAFT_ID, DRAFT_NAME = "0", "prelabel"  # CVAT numbers its own tasks from 1
_CORNERS = ("xtl", "ytl", "xbr", "ybr")


def _write(folder: Path, classes: Sequence[str], drafts: Sequence[Draft]) -> None:
    check_names(classes)
    labels = [E.label(E.name(name), E.type("rectangle"), E.attributes()) for name in classes]
    task = E.task(E.id(DRAFT_ID), E.name(DRAFT_NAME), E.size(str(len(drafts))), E.mode("annotation"), E.labels(*labels))
    root = E.annotations(E.version("1.1"), E.meta(task))
    for number, (name, size, rows, _) in enumerate(drafts):
        image = E.image(id=str(number), name=name, width=str(size.width), height=str(size.height))
        for index, _, box in rows:
            corners = dict(zip(_CORNERS, map(str, box), strict=True))
            image.append(E.box(label=classes[index], source="auto", occluded="0", **corners, z_order="0"))
        root.append(image)
    write_xml(root, folder / "annotations.xml", declaration=True)


WRITER = Writer(
    _write,
    (
        "Pack it: cd {in_shell} && python -m zipfile -c cvat.zip annotations.xml images",
        'In CVAT, create a project without labels. Under Actions, Import dataset, choose "CVAT 1.1" and cvat.zip.',
        'Correct the boxes. Under Actions, Export dataset, choose "CVAT for images 1.1" and Save images.',
        "Give the exported zip to finetune. This folder still holds the detector's boxes.",
    ),
)
