"""Each Detic, from a checkpoint in the official layout to Triton, gives the original implementation's detections."""

import json
import os
import shutil

import numpy as np
import pytest

import fsod_deploy
from fsod_deploy.export.backends.plan_builder import build_plan
from tests.models.detic import standins
from tests.serving.support import free_server
from tests.support import unavailable

# Each export takes minutes. The four share all but the backbone, and benchmarks/detic_served.py takes every one.
# Otherwise Swin-B has two blocks in each stage, and is compared with itself in PyTorch, which test_inference.py checks.
EVERY = bool(os.environ.get("FSOD_DEPLOY_EVERY_DETIC"))
MODELS = standins.MODELS if EVERY else ["detic-r18", "detic-swin-b"]


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("detic"), request.param
    np.save(folder / "vectors.npy", standins.golden(model)["class_embeddings"])
    shutil.copy(standins.image(), folder)
    labels = {
        "images": [{"id": 1, "file_name": "picture.png", "width": 525, "height": 701}],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(7)],
        "annotations": [],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    settings = {"weights": standins.checkpoint(model), "class_vectors": folder / "vectors.npy", "size": "600x450"}
    with pytest.MonkeyPatch.context() as patch:
        shallow = model == "detic-swin-b" and not EVERY
        if shallow:
            patch.setattr("fsod_deploy.models.detic.swin._DEPTHS", (2, 2, 2, 2))
            settings["size"] = "300x225"
        run = fsod_deploy.finetune(folder / "labels.json", folder / "golden", model=model, steps=0, **settings)
        golden = standins.golden(model)
        if shallow:
            own = fsod_deploy.load(run, device="cpu").predict(standins.image(), 0)
            golden = {"det_boxes": own.boxes, "det_scores": own.scores, "det_classes": own.classes}
        repository = fsod_deploy.export(run, folder / "repo", max_batch=2, device="cpu").parent
    yield golden, repository
    shutil.rmtree(folder)


def test_triton_gives_the_golden_detections(exported):
    golden, repository = exported
    with free_server(repository) as server, fsod_deploy.load(f"{server.grpc_url}/golden") as detector:
        found, _blank = detector.predict_batch([standins.image(), np.zeros((50, 80, 3), np.uint8)], threshold=0)
    assert standins.unmatched_share(found.boxes, found.scores, found.classes, golden) <= 0.01


def test_its_graphs_compile_with_tensorrt_rtx(exported, tmp_path):
    try:
        import tensorrt_rtx
    except ImportError:
        unavailable("TensorRT-RTX is not installed")
    graphs = list(exported[1].glob("*/1/model.onnx"))
    assert len(graphs) == 2
    for graph in graphs:
        build_plan(graph, tmp_path / "model.plan", 8, trt=tensorrt_rtx)
        assert (tmp_path / "model.plan").stat().st_size > 1_000_000
    (tmp_path / "model.plan").unlink()
