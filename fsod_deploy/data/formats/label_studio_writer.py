"""Drafts as Label Studio's tasks with predictions, and the labelling config that they refer to."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lxml.builder import E

from .interface import Draft, Writer
from .xml_writing import check_names, write_xml

CONFIG = "label_config.xml"


def _write(folder: Path, classes: Sequence[str], drafts: Sequence[Draft]) -> None:
    check_names(classes)
    # In a label's value, $ starts a variable. Its alias is what a region stores.
    labels = [
        E.Label(value=name.replace("$", "\N{FULLWIDTH DOLLAR SIGN}"), alias=name)
        if "$" in name
        else E.Label(value=name)
        for name in classes
    ]
    view = E.View(
        E.Image(name="image", value="$image", zoom="true", zoomControl="true"),
        E.RectangleLabels(*labels, name="label", toName="image", canRotate="false"),
    )
    write_xml(view, folder / CONFIG, declaration=False)
    tasks = [_task(draft, classes) for draft in drafts]
    (folder / "tasks.json").write_text(json.dumps(tasks, allow_nan=False) + "\n", "utf-8")


def _task(draft: Draft, classes: Sequence[str]) -> dict[str, Any]:
    height, width = draft.size
    regions = [
        {
            "id": f"box{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": score,
            "value": {
                "x": 100 * x1 / width,
                "y": 100 * y1 / height,
                "width": 100 * (x2 - x1) / width,
                "height": 100 * (y2 - y1) / height,
                "rotation": 0,
                "rectanglelabels": [classes[index]],
            },
        }
        for number, (index, score, (x1, y1, x2, y2)) in enumerate(draft.rows, 1)
    ]
    data = {"image": f"/data/local-files/?d=images/{quote(draft.name)}"}
    mean = round(sum(score for _, score, _ in draft.rows) / max(len(regions), 1), 4)
    return {
        "data": data | ({"reason": draft.reason} if draft.reason else {}),
        "predictions": [{"model_version": "fsod-deploy", "score": mean, "result": regions}],
    }


WRITER = Writer(
    _write,
    (
        "Start it: LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={in_shell} "
        "label-studio",
        f"Create a project. Under Labeling Setup, Custom template, paste {CONFIG}.",
        "Under Settings, Cloud Storage, add a source of the type Local files, and save it without syncing: {images}",
        "Import tasks.json. Correct the boxes, and submit each image.",
        "Export as JSON, and save that file beside tasks.json. The folder is then read as the corrected labels.",
    ),
)
