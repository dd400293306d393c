"""Every format. To add one, write a module with a `Format`, and list it here."""

from . import (
    coco,
    createml,
    csv_boxes,
    cvat,
    detectron2,
    hugging_face,
    kitti,
    label_studio,
    labelme,
    nuimages,
    tfa,
    via,
    voc,
    yolo,
)
from .interface import Writer

# A file belongs to the first that recognises it. TFA's files are COCO files with telling names.
FORMATS = [
    tfa.FORMAT,
    coco.FORMAT,
    label_studio.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
    labelme.FORMAT,
    cvat.FORMAT,
    createml.FORMAT,
    csv_boxes.FORMAT,
    via.FORMAT,
    hugging_face.FORMAT,
    kitti.FORMAT,
    nuimages.FORMAT,
    detectron2.FORMAT,
]


def writers() -> dict[str, Writer]:
    return {format.name: format.writer for format in FORMATS if format.writer}
