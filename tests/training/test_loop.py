"""The training loop: its log, accumulation, several processes, and what it leaves of the caller's state."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.models.device import choose_device, true_float32
from fsod_deploy.training.fitting import loop
from fsod_deploy.training.fitting.augmentation import View
from fsod_deploy.training.fitting.checkpoints import Checkpoints
from fsod_deploy.training.fitting.comm import Comm
from fsod_deploy.training.fitting.losses import LiveLossComputer
from fsod_deploy.training.fitting.optimisers import schedule
from fsod_deploy.training.fitting.state import state_of
from fsod_deploy.training.settings import make_recipe
from fsod_deploy.training.teaching.negatives import class_masks
from tests.toy_family import Grid, GridSpec
from tests.training.support import small_detic, stored, tensors


def distance(first, second):
    return torch.stack([(first[name] - second[name]).square().sum() for name in first]).sum().sqrt()


def without_noise(name, tensor):
    """A layer norm leaves one direction without variance. Its gradient is rounding alone, which Adam magnifies."""
    return tensor[:, 1:] if name.endswith("correction.weight") else tensor


def assert_same_training(run, expected, start):
    one, other = (
        {name: without_noise(name, value) for name, value in tensors(each).items()} for each in (run, expected)
    )
    trained = {name: other[name] for name in start if not name.endswith(("centre", "whitening"))}
    assert distance(trained, one) < 1e-3 * distance(trained, {name: without_noise(name, start[name]) for name in start})
    ours, theirs = (stored(each, "losses")["trainings"] for each in (run, expected))
    assert ours.keys() == theirs.keys()
    for title, history in theirs.items():
        if "loss_l2_sp" in history:  # which counts that direction too
            assert ours[title].pop("loss_l2_sp") == pytest.approx(history.pop("loss_l2_sp"), rel=0.05)
        assert ours[title] == {name: pytest.approx(values, rel=2e-3, abs=1e-5) for name, values in history.items()}


def test_every_steps_losses_are_kept_and_plotted(train):
    run = train(steps=30, folds=2)
    trainings = stored(run, "losses")["trainings"]
    assert list(trainings) == ["Cross-validation, fold 1 of 2", "Cross-validation, fold 2 of 2", "Training"]
    history = trainings["Training"]
    assert history.pop("lr") == pytest.approx([0.05 * schedule(step, 30, 10) for step in range(30)], rel=1e-4)
    total = history.pop("total_loss")
    assert list(history) == ["loss_cls", "loss_box_reg", "loss_l2_sp"]
    assert total == pytest.approx([sum(step) for step in zip(*history.values(), strict=True)], rel=1e-3)
    assert history["loss_l2_sp"][0] == 0 < history["loss_l2_sp"][-1]
    assert total[-1] < total[0]
    page = (run.path / "report.html").read_text("utf-8").split('id="losses"')[1].split("</section>")[0]
    assert (page.count("<figure>"), page.count("<polyline"), page.count("class=fold")) == (4, 12, 8)


def test_l2_sp_is_half_the_squared_distance_from_the_start_per_image(train):
    first = train(steps=1, l2_sp=3, warmup_steps=0, train="box")
    second = train(steps=2, l2_sp=3, warmup_steps=0, train="box")
    moved = sum(tensors(first)[name].square().sum() for name in ("head.refiner.weight", "head.box_offset"))
    expected = 3 / 2 * moved.item() / len(stored(first, "split")["images"])
    assert stored(second, "losses")["trainings"]["Training"]["loss_l2_sp"] == pytest.approx([0, expected], rel=1e-3)


@pytest.mark.parametrize("passes", [3, 50])
def test_accumulation_reaches_the_weights_of_one_pass(train, passes):
    settings = {"batch_size": 7, "negatives": "fed"}
    assert_same_training(train(**settings, accumulation_steps=passes), train(**settings), tensors(train(steps=0)))


def test_two_processes_reach_the_weights_of_one(train):
    """Three passes of 2, 2 and 1 images, so the second process is idle in the last."""
    settings = {"batch_size": 5, "folds": 2, "negatives": "pseudo", "teachers": ["zero-shot", "naive"]}
    one, two = train(**settings), train(**settings, devices=2, accumulation_steps=3)
    assert_same_training(two, one, tensors(train(steps=0)))
    assert two.metrics["thresholds"] == pytest.approx(one.metrics["thresholds"], abs=2e-3)


def test_detic_under_torchrun_reaches_the_weights_of_one_process(train, workbench, tmp_path):
    """Its normalisers depend on the images, and the two processes get 2 and 1 of them."""
    settings = small_detic(tmp_path) | {
        "train": "rpn,box",
        "batch_size": 3,
        "crop": 64,
        "negatives": "naive",
        "shots": 2,
    }
    (tmp_path / "recipe.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "fsod_deploy.cli"]
    flags = [workbench, "--config", tmp_path / "recipe.yaml", "--device", "cpu", "--out", tmp_path / "two", "--json"]
    printed = json.loads(subprocess.check_output([*torchrun, "finetune", *flags]))
    two, one = fsod_deploy.Run(Path(printed["run"]), "detic-r18", (), {}), train(**settings)
    with fsod_deploy.load(train(**settings | {"steps": 0}), device="cpu") as detector:
        start = {name: value for name, value in detector.network.state_dict().items() if name in tensors(one)}
    assert_same_training(two, one, start)


def test_a_failure_in_the_processes_is_the_callers_error(train, tmp_path):
    with pytest.raises(FsodError, match="The teacher 'nobody' is not"):
        train(tmp_path / "run", devices=2, teachers="nobody")
    with pytest.raises(FsodError, match="how many GPUs"):
        train(tmp_path / "run", devices=0)
    assert list(tmp_path.iterdir()) == []


def test_the_callers_seed_stays(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("The GPUs were seeded."))
    before = torch.get_rng_state()
    fsod_deploy.load(train(classifier="cosine"), device="cpu").close()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_callers_tf32_flags_come_back_when_the_last_block_ends(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)

    def flags():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    before = flags()
    first, second = true_float32(torch.device("cuda")), true_float32(torch.device("cuda"))
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)  # as with threads, they need not end in order
    assert flags() == ("ieee", "ieee")
    second.__exit__(None, None, None)
    assert flags() == before != ("ieee", "ieee")
    assert torch.backends.cudnn.allow_tf32


def test_a_gpu_is_chosen_by_its_number(monkeypatch):
    for name, answer in (("is_available", True), ("device_count", 2), ("current_device", 0)):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert [str(choose_device(name)) for name in (None, "cuda:1", "cpu")] == ["cuda:0", "cuda:1", "cpu"]
    with pytest.raises(FsodError, match="no cuda:2: PyTorch finds 2"):
        choose_device("cuda:2")


def test_the_optimizer_is_adamw_with_clipping_a_schedule_and_a_rate_per_part(workbench, tmp_path):
    """The toy family's training, beside the same steps written out."""
    data, network = read_dataset(workbench), Grid(GridSpec("grid", 3), None)
    settings = {"learning_rate": 0.1, "part_rates": {"box": 1e-3}, "weight_decay": 0.5, "warmup_steps": 2}
    recipe = make_recipe(settings | {"train": "rpn,box,classifier", "hflip": False, "batch_size": len(data.samples)})
    network.parts = lambda: {"box": [network.trunk.gain], "classifier": list(network.head.parameters())}
    compute, masks, images = (
        LiveLossComputer(network, data, recipe),
        class_masks(data, "naive"),
        range(len(data.samples)),
    )
    start = state_of(network)
    trained = loop.train(
        compute, masks, images, steps=6, stops={6}, checkpoints=Checkpoints(tmp_path / "run"), comm=Comm(), title=""
    )
    torch.testing.assert_close(state_of(network), start, rtol=0, atol=0)

    optimizer = torch.optim.AdamW([{"params": part} for part in network.parts().values()], weight_decay=0.5)
    batch = compute.load(compute.draw([View(image) for image in images], masks, np.random.default_rng(0)))
    for step in range(6):
        for group, rate in zip(optimizer.param_groups, (1e-3, 0.1), strict=True):
            group["lr"] = rate * schedule(step, 6, 2)
        optimizer.zero_grad()
        compute(batch)["loss_cls"].mean.backward()
        for parameter in network.parameters():
            parameter.grad.clamp_(-1, 1)
        optimizer.step()
    torch.testing.assert_close(trained.states[6], state_of(network), rtol=1e-3, atol=1e-6)
