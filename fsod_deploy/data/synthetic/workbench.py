"""A small labelled dataset that is drawn on the spot: nuts, washers and bolts on a workbench."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ...files import write_text
from .noise import generated_images

CLASSES = ("hex nut", "washer", "bolt")
_WIDTH, _HEIGHT = 640, 480
_COLUMNS, _ROWS = 4, 3
_SPRITE = 256


def draw_workbench(folder: Path, name: str, count: int, seed: int) -> Path:
    """Write `count` fully labelled images to folder/images, and return their COCO file, folder/NAME.json."""
    random = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    grain = Image.open(io.BytesIO(generated_images(1)[0])).convert("L").resize((_WIDTH // 16, _HEIGHT))
    grain = grain.resize((_WIDTH, _HEIGHT)).convert("RGB")
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(count):
        wood = int(random.integers(105, 180))
        image = Image.blend(Image.new("RGB", grain.size, (wood, wood * 2 // 3, wood // 3)), grain, 0.25)
        for cell in random.choice(_COLUMNS * _ROWS, random.integers(4, 8), replace=False).tolist():
            index = int(random.integers(len(CLASSES)))
            sprite = _sprite(CLASSES[index], random)
            left = cell % _COLUMNS * _WIDTH // _COLUMNS + int(random.integers(_WIDTH // _COLUMNS - sprite.width))
            top = cell // _COLUMNS * _HEIGHT // _ROWS + int(random.integers(_HEIGHT // _ROWS - sprite.height))
            image.paste("black", (left + 3, top + 4), sprite.getchannel("A").filter(ImageFilter.GaussianBlur(3)))
            image.paste(sprite, (left, top), sprite)
            box = {"bbox": [left, top, *sprite.size], "area": sprite.width * sprite.height, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": index + 1} | box)
        images.append({"id": number, "file_name": f"{name}-{number:02}.jpg", "width": _WIDTH, "height": _HEIGHT})
        image.save(folder / "images" / images[-1]["file_name"], quality=90)
    categories = [{"id": index, "name": title} for index, title in enumerate(CLASSES, 1)]
    path = folder / f"{name}.json"
    write_text(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def _sprite(kind: str, random: np.random.Generator) -> Image.Image:
    """One part at a random size and angle, cropped to its outline."""
    sprite = Image.new("RGBA", (_SPRITE, _SPRITE))
    pen, middle = ImageDraw.Draw(sprite), _SPRITE // 2
    level = int(random.integers(150, 230))
    metal, edge = (level, level, level + 15), (level // 2,) * 3
    if kind == "bolt":
        pen.rectangle((middle - 20, 60, middle + 20, 235), metal, edge, 3)
        for row in range(110, 230, 12):
            pen.line((middle - 22, row + 6, middle + 22, row), edge, 4)
        pen.rounded_rectangle((middle - 42, 28, middle + 42, 66), 6, metal, edge, 4)
    else:
        if kind == "hex nut":
            pen.regular_polygon((middle, middle, 85), 6, fill=metal, outline=edge, width=5)
            pen.circle((middle, middle), 66, outline=edge, width=2)
        else:
            pen.circle((middle, middle), 80, metal, edge, 4)
        pen.circle((middle, middle), 38, (0, 0, 0, 0), edge, 6)
    side = int(random.integers(80, 150))
    sprite = sprite.rotate(random.uniform(0, 360), Image.Resampling.BICUBIC).resize((side, side))
    return sprite.crop(sprite.getchannel("A").point(lambda alpha: alpha > 64).getbbox())
