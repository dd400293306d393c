"""The training loop, for any network and any set of its parts, on one device or several."""

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import FsodError
from ...models import Loss, mixed_precision, repeatable, tensors_key
from ...prefetching import prefetch
from ...progress import notice, track
from ..masks import ClassMask
from .checkpoints import Checkpoints, stamp
from .comm import Comm
from .losses import Input, LossComputer
from .optimisers import optimisers_of, schedule
from .sampling import batches, box_shares, repeat_factors
from .state import State, applied, batch_statistics, state_of, trained_parameters

_GOOD_STATE_EVERY = 20

# Per name, such as loss_cls, total_loss and lr: the value at every step.
LossHistory = dict[str, list[float]]


class Trained(NamedTuple):
    states: dict[int, State]  # at each of the stops
    history: LossHistory


class Diverged(FsodError):
    """The loss is not finite. `state` is that of `good_step`."""

    def __init__(self, title: str, step: int, good_step: int, state: State, learning_rate: float) -> None:
        self.what = f"{title}: the loss is not finite at step {step}."
        super().__init__(f"{self.what} Lower learning_rate (now {learning_rate:g}) in a --config recipe.")
        self.good_step, self.state = good_step, state


@contextmanager
def preliminary() -> Iterator[None]:
    """Around a training whose weights are not the run's, such as a fold's or a teacher's: it has no state to keep."""
    try:
        yield
    except Diverged as error:
        raise FsodError(str(error)) from None


def announce_precision(device: torch.device, bf16: bool) -> None:
    if bf16 and device.type == "cpu":
        notice("Training uses 16-bit numbers (BF16), for speed. The recipe key `bf16: false` turns that off.")


def train(
    compute: LossComputer,
    masks: Sequence[ClassMask],
    images: Sequence[int],
    *,
    steps: int,
    stops: Collection[int],
    checkpoints: Checkpoints,
    comm: Comm,
    title: str,
) -> Trained:
    """Follow a schedule of `steps` on `images`, up to the last of `stops`. The network is left as it was."""
    network, recipe, device, last = compute.network, compute.recipe, compute.device, max(stops)
    model: nn.Module = _Objective(compute, recipe.l2_sp * _prior_share(compute, masks, images) / len(images))
    if comm.world_size > 1:
        model = DistributedDataParallel(model, find_unused_parameters=True)
    optimisers, share = optimisers_of(network, recipe), partial(schedule, steps=steps, warmup=recipe.warmup_steps)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(one, lambda step: share(step)) for one in optimisers]
    scaler = torch.GradScaler(device.type, init_scale=2.0**10, enabled=device.type == "cuda")
    stateful: dict[str, Any] = {f"state {row}": one for row, one in enumerate((scaler, *optimisers, *schedulers))}

    key = _fingerprint(compute, masks, images, steps, stops)
    stored = comm.on_main(lambda: checkpoints.load(key)) or {"step": 0, "now": {}, "states": {}, "history": {}}
    first, history = stored["step"], stored["history"]
    states = {stop: {name: one.to(device) for name, one in state.items()} for stop, state in stored["states"].items()}
    if 0 < first < last:  # a finished one may be this command's own
        notice("Going on from step %d of an interrupted training.", first)
        for name, part in stateful.items():
            part.load_state_dict(stored[name] or part.state_dict())  # a CPU stores no loss scale

    loader = _loader(compute, masks, images, range(first, last), comm)
    with applied(network, stored["now"]), batch_statistics(network), repeatable(device):
        good_step, good = first, state_of(network)
        for step, micro_batches in track(enumerate(loader, first), title, last - first, lambda: _status(history)):
            losses = _backward(model, micro_batches, scaler, comm)
            if not math.isfinite(losses["total_loss"]):
                raise Diverged(title, step + 1, good_step, good, recipe.learning_rate)
            if step - good_step >= _GOOD_STATE_EVERY:
                good_step, good = step, state_of(network)
            losses["lr"] = recipe.learning_rate * share(step)
            for name, value in losses.items():
                history.setdefault(name, []).append(float(f"{value:.5g}"))

            for optimiser in optimisers:
                scaler.unscale_(optimiser)
            nn.utils.clip_grad_value_(network.parameters(), 1.0)
            for optimiser, scheduler in zip(optimisers, schedulers, strict=True):
                scaler.step(optimiser)
                scheduler.step()
            scaler.update()
            network.zero_grad()

            if step + 1 in stops:
                states[step + 1] = state_of(network)
            if not comm.rank and checkpoints.due(finished=step + 1 == last):
                progress = {"step": step + 1, "now": state_of(network), "states": states, "history": history}
                checkpoints.save(key, progress | {name: part.state_dict() for name, part in stateful.items()})

    if not all(tensor.isfinite().all() for tensor in states[last].values()):
        raise Diverged(title, last, good_step, good, recipe.learning_rate)
    return Trained(states, history)


def _prior_share(compute: LossComputer, masks: Sequence[ClassMask], images: Sequence[int]) -> float:
    """What remains of `l2_sp`, which suits the drawn boxes alone. With found ones, the network may move further."""
    drawn = max(sum(len(compute.dataset.samples[image].classes) for image in images), 1)
    return math.sqrt(drawn / (drawn + sum(masks[image].found.confidences.sum() for image in images)))


class _MicroBatch(NamedTuple):
    inputs: list[Input]
    weight: float  # the fraction of the step's images, that all processes together have in this pass
    idle: bool  # this process has none of them, and only takes part in the exchange of gradients


class _Objective(nn.Module):
    """The losses as a module's output, as DistributedDataParallel needs them."""

    def __init__(self, compute: LossComputer, l2_sp: float) -> None:
        super().__init__()
        self.network, self._compute, self._l2_sp = compute.network, compute, l2_sp
        self._start = state_of(self.network) if l2_sp else {}

    def forward(self, inputs: Sequence[Input]) -> dict[str, Loss]:
        with mixed_precision(self._compute.device, bool(self._compute.recipe.bf16)):
            losses = self._compute(inputs)
        if self._l2_sp:  # half the squared distance from the start, which keeps the network close to zero-shot
            now = trained_parameters(self.network)
            squares = torch.stack([(value - self._start[name]).square().sum() for name, value in now.items()])
            losses["loss_l2_sp"] = Loss(self._l2_sp / 2 * squares.sum(), 1)
        return losses


def _backward(
    model: nn.Module, micro_batches: Sequence[_MicroBatch], scaler: torch.GradScaler, comm: Comm
) -> dict[str, float]:
    """Accumulate one step's gradients, and return its losses. Each is normalised over all the processes."""
    terms = []
    for batch in micro_batches:
        later = isinstance(model, DistributedDataParallel) and batch is not micro_batches[-1]
        with cast(DistributedDataParallel, model).no_sync() if later else nullcontext():
            losses: dict[str, Loss] = model(batch.inputs)
            totals = torch.stack([loss.total for loss in losses.values()]) * (not batch.idle)
            counts = torch.stack([torch.as_tensor(loss.normaliser).to(totals) for loss in losses.values()])
            terms.append(batch.weight * totals / comm.all_reduce(counts * (not batch.idle)).clamp(min=1))
            scaler.scale(comm.world_size * terms[-1].sum()).backward()  # the processes' gradients are averaged
    means = comm.all_reduce(torch.stack(terms).sum(dim=0)).tolist()
    return dict(zip(losses, means, strict=True)) | {"total_loss": sum(means)}


def _loader(
    compute: LossComputer, masks: Sequence[ClassMask], images: Sequence[int], steps: range, comm: Comm
) -> Iterator[list[_MicroBatch]]:
    """This process's part of each step's batch. The batch depends on the seed and the step alone."""
    recipe, by_image = compute.recipe, [compute.views(image) for image in images]
    views = [view for some in by_image for view in some]
    samples = [compute.dataset.samples[image] for image in images]
    factors = repeat_factors(samples, len(compute.dataset.categories), recipe.repeat_threshold)
    if recipe.trains_trunk and recipe.crop and (shares := box_shares(samples, [masks[image] for image in images])):
        totals = np.array([some.sum() for some in shares])
        factors *= np.where(totals > 0, totals / totals.mean(), 1)
    elif recipe.adapts:  # a pass costs the same whatever it shows, so crowded images come more often
        factors *= np.sqrt(
            [max(len(one.classes) + len(masks[image].found), 1) for one, image in zip(samples, images, strict=True)]
        )
    size = recipe.batch_size if recipe.trains_trunk else min(recipe.batch_size, len(views))
    order = batches(np.repeat(factors, [len(some) for some in by_image]), size, recipe.seed)
    passes = min(recipe.accumulation_steps, size)

    def load(drawn: tuple[int, list[int]]) -> list[_MicroBatch]:
        step, rows = drawn
        batch = compute.draw([views[row] for row in rows], masks, np.random.default_rng([recipe.seed, step]))
        whole = [batch[first::passes] for first in range(min(passes, len(batch)))]
        parts = [(part, part[comm.rank :: comm.world_size]) for part in whole]
        return [_MicroBatch(compute.load(own or part[:1]), len(part) / len(batch), not own) for part, own in parts]

    return prefetch(load, enumerate(islice(order, steps.start, steps.stop), steps.start))


def _status(history: LossHistory) -> str:
    recent = history.get("total_loss", [])[-20:]
    return f"loss {np.mean(recent):.3g}" if recent else ""


def _fingerprint(
    compute: LossComputer, masks: Sequence[ClassMask], images: Sequence[int], steps: int, stops: Collection[int]
) -> str:
    network, tensors = compute.network, compute.network.state_dict()
    task = tensors_key(tensors[name] for name in network.task_tensors() | state_of(network).keys())
    recipe = compute.recipe.model_copy(update={"max_latency": None})  # so that another limit reuses this training
    settings = recipe, network.spec, network.canvas, network.base, task, steps, sorted(stops)
    digest = hashlib.sha256(repr(settings).encode())
    for image in images:
        sample = compute.dataset.samples[image]
        digest.update(repr(stamp(sample)).encode())
        for array in (sample.boxes, sample.classes, sample.crowd, *masks[image].arrays()):
            digest.update(array.tobytes())
    return digest.hexdigest()[:32]
