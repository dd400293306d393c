"""Every format. To add one, write a module with a `Format`, and list it here."""

from . import coco, detectron2, label_studio, labelme, nuimages, tfa, voc, yolo

# A file belongs to the first that recognises it. TFA's files are COCO files with telling names.
FORMATS = [
    tfa.FORMAT,
    coco.FORMAT,
    label_studio.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
    labelme.FORMAT,
    nuimages.FORMAT,
    detectron2.FORMAT,
]
