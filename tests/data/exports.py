"""Writes the same labels as each tool does. A scene is {image's stem: [(class, [x1, y1, x2, y2])]}."""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 80, 50
SCENE = {"one": [("cat", [8, 10, 40, 30]), ("dog", [20, 5, 60, 45])], "two": [("dog", [0, 0, 80, 50])], "three": []}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def image(path, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list(str(path).encode()) if seed is None else seed)
    Image.fromarray(random.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)).save(path)
    return path


def voc(folder, scene=SCENE, labels="", images=""):
    for stem, objects in scene.items():
        image(folder / images / f"{stem}.jpg")
        body = "".join(
            f"<object><name>{escape(name)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for name, (x1, y1, x2, y2) in objects
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        put(folder / labels / f"{stem}.xml", f"<annotation><filename>{stem}.jpg</filename>{size}{body}</annotation>")
    return folder


def yolo(folder, scene=SCENE, labels="labels/train", images="images/train", layout="train: images/train\n"):
    names = sorted({name for objects in scene.values() for name, _ in objects})
    for stem, objects in scene.items():
        image(folder / images / f"{stem}.jpg")
        rows = [
            f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, (x1, y1, x2, y2) in objects
        ]
        put(folder / labels / f"{stem}.txt", "".join(rows))
    if layout is not None:
        put(folder / "data.yaml", f"{layout}names: {json.dumps(names, ensure_ascii=False)}\n")
    return folder


def labelme(folder, scene=SCENE):
    for stem, objects in scene.items():
        image(folder / f"{stem}.jpg")
        shapes = [{"label": name, "points": [box[2:], box[:2]], "shape_type": "rectangle"} for name, box in objects]
        fields = {"imagePath": f"{stem}.jpg", "imageHeight": HEIGHT, "imageWidth": WIDTH}
        put(folder / f"{stem}.json", {"shapes": shapes} | fields)
    return folder


def region(value, **fields):
    return {"original_width": WIDTH, "original_height": HEIGHT, "value": value} | fields


def label_studio(folder, scene=SCENE, minimal=False):
    tasks = []
    for number, (stem, objects) in enumerate(scene.items(), 1):
        image(folder / "images" / f"{stem}.jpg")
        values = [
            {"x": 100 * x1 / WIDTH, "y": 100 * y1 / HEIGHT, "rectanglelabels": [name]}
            | {"width": 100 * (x2 - x1) / WIDTH, "height": 100 * (y2 - y1) / HEIGHT}
            for name, (x1, y1, x2, y2) in objects
        ]
        data = {"image": f"/data/upload/3/0a1b2c3d-{stem}.jpg"}
        if minimal:
            tasks.append(data | {"id": number, "annotation_id": number, "label": [region({}) | one for one in values]})
        else:
            tasks.append({"id": number, "data": data, "annotations": [{"result": list(map(region, values))}]})
    put(folder / "project-3.json", tasks)
    return folder


def scene_of(dataset):
    return {
        sample.path.stem: [
            (dataset.names[index], box)
            for index, box in zip(sample.classes.tolist(), sample.boxes.round(6).tolist(), strict=True)
        ]
        for sample in dataset.samples
    }
