"""AdamW with a warm-up and a cosine, for any network and any set of its parts."""

import hashlib
import math
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..errors import FsodError
from ..models import mixed_precision, repeatable
from ..progress import log, track
from .checkpoints import Checkpoints
from .losses import LossComputer
from .prefetching import prefetch
from .sampling import batches, repeat_factors

# The values of the trained parameters, in `Trainer.parameters`' order.
State = list[Tensor]

_GOOD_STATE_EVERY = 20
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Diverged(FsodError):
    """The loss is not finite. The network has been put back to `good_step`."""

    def __init__(self, step: int, good_step: int, learning_rate: float) -> None:
        super().__init__(
            f"The loss is not finite at step {step}. Lower learning_rate (now {learning_rate:g}) in a --config recipe."
        )
        self.good_step = good_step


class Trainer:
    """Trains the recipe's parts, any number of times, always from the values that they have now."""

    def __init__(self, lessons: LossComputer, checkpoints: Checkpoints) -> None:
        self._lessons = lessons
        self._checkpoints = checkpoints
        self._recipe = recipe = lessons.recipe
        parts = lessons.network.parts()
        self._parts = {name: values for name, values in parts.items() if name in recipe.parts}
        self.parameters = [parameter.requires_grad_() for values in self._parts.values() for parameter in values]
        self.start = self.state()

    def state(self) -> State:
        return [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def apply(self, state: State, strength: float = 1) -> None:
        """Put the network at `strength` times the way from its start to `state`."""
        for parameter, start, end in zip(self.parameters, self.start, state, strict=True):
            parameter.copy_(torch.lerp(start, end, strength))

    def fit(self, images: Sequence[int], steps: int, stops: Collection[int], title: str) -> dict[int, State]:
        """Follow a schedule of `steps` up to the last of `stops`, and return the state at each of those."""
        lessons, recipe, device = self._lessons, self._recipe, self._lessons.device
        samples = [lessons.dataset.samples[image] for image in images]
        by_image = [lessons.views(image) for image in images]
        views = [view for some in by_image for view in some]
        factors = repeat_factors(samples, len(lessons.dataset.categories), recipe.repeat_threshold)
        size = recipe.batch if recipe.trains_trunk else min(recipe.batch, len(views))
        order = batches(np.repeat(factors, [len(some) for some in by_image]), size, recipe.seed)

        self.apply(self.start)
        rates = [recipe.part_rates.get(name, recipe.learning_rate) for name in self._parts]
        groups = [{"params": values} for values in self._parts.values()]
        optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        key = self._fingerprint(images, steps, stops)
        done, states, scale = self._restore(key, optimizer, stops)
        scaler = torch.GradScaler(device.type, init_scale=scale, enabled=device.type == "cuda")
        good_step, good, last = done, self.state(), max(stops)

        loaded = prefetch(
            lambda drawn: lessons.load(
                [views[row] for row in drawn[1]], np.random.default_rng([recipe.seed, drawn[0]])
            ),
            enumerate(islice(order, done, last), done),
        )
        with repeatable(device):
            for step, batch in track(enumerate(loaded, done), title, last - done):
                with mixed_precision(device):
                    losses = lessons.losses(batch)
                loss = torch.stack([loss.mean for loss in losses.values()]).sum() + self._penalty() / len(images)
                if not torch.isfinite(loss):
                    self.apply(good)
                    raise Diverged(step + 1, good_step, recipe.learning_rate)
                if step - good_step >= _GOOD_STATE_EVERY:
                    good_step, good = step, self.state()

                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * schedule(step, steps, recipe.warmup_steps)
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_value_(self.parameters, 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if step + 1 in stops:
                    states[step + 1] = self.state()
                if self._checkpoints.due(finished=step + 1 == last):
                    self._store(key, optimizer, step + 1, states, scaler.get_scale())

        if not all(tensor.isfinite().all() for tensor in states[last]):
            self.apply(good)
            raise Diverged(last, good_step, recipe.learning_rate)
        return states

    def _penalty(self) -> Tensor | float:
        """Half the squared distance from the start, which keeps the network close to zero-shot."""
        if not self._recipe.penalty:
            return 0.0
        squares = [(now - start).square().sum() for now, start in zip(self.parameters, self.start, strict=True)]
        return self._recipe.penalty / 2 * torch.stack(squares).sum()

    def _fingerprint(self, images: Sequence[int], steps: int, stops: Collection[int]) -> str:
        lessons = self._lessons
        digest = hashlib.sha256(f"{self._recipe!r} {lessons.network.base} {steps} {sorted(stops)}".encode())
        for image in images:
            sample, evidence = lessons.dataset.samples[image], lessons.evidence[image]
            digest.update(f"{sample.id!r} {sample.path.stat().st_mtime_ns}".encode())
            for array in (sample.boxes, sample.classes, sample.crowd, *vars(evidence).values()):
                digest.update(array.tobytes())
        tensors = lessons.network.state_dict()
        for name in sorted(lessons.network.task_tensors()):
            digest.update(tensors[name].cpu().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _store(
        self, key: str, optimizer: torch.optim.Optimizer, done: int, states: dict[int, State], scale: float
    ) -> None:
        tensors = {"done": torch.tensor(done), "scale": torch.tensor(scale)}
        for index, parameter in enumerate(self.parameters):
            tensors[f"now.{index}"] = parameter
            tensors |= {f"{stop}.{index}": state[index] for stop, state in states.items()}
            tensors |= {f"{name}.{index}": value for name, value in optimizer.state[parameter].items()}
        self._checkpoints.save(key, tensors)

    def _restore(
        self, key: str, optimizer: torch.optim.Optimizer, stops: Collection[int]
    ) -> tuple[int, dict[int, State], float]:
        """The steps already done, the states at the stops among them, and the loss scale."""
        stored = self._checkpoints.load(key)
        if stored is None:
            return 0, {}, 2.0**10
        stored = {name: tensor.to(self._lessons.device, copy=True) for name, tensor in stored.items()}
        done, indices = int(stored["done"]), range(len(self.parameters))
        log.info("Going on from step %d of an interrupted training.", done)
        self.apply([stored[f"now.{index}"] for index in indices])
        for index, parameter in enumerate(self.parameters):
            if f"step.{index}" in stored:
                optimizer.state[parameter] = {name: stored[f"{name}.{index}"] for name in _MOMENTS}
        states = {stop: [stored[f"{stop}.{index}"] for index in indices] for stop in stops if stop <= done}
        return done, states, float(stored["scale"])


def schedule(step: int, steps: int, warmup: int) -> float:
    """The share of the full learning rate at `step`, counted from 0. The warm-up is at most half the steps."""
    warmup = min(warmup, steps // 2)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
