"""OWL's class and box heads, each with a small learned correction. Untrained, they give transformers' own output."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..digeo import Margins
from ..interface import Features, Head, Loss, Predictions
from ..targets import Target
from .classifier import Classifier
from .grid import Grid
from .matching import match
from .set_loss import set_losses
from .whitening import WhitenedLinear

_BOX_GAIN, _BOX_OFFSET_GAIN = 0.5, 0.3
# A tile's box that comes this near to an edge inside the image, as a share of the tile, shows only part of an object.
_EDGE = 0.01
# Most patches are plain background. Training takes the likeliest fifth, and every eighth of the rest at 8 times
# the weight.
_LIKELIEST, _THINNING = 5, 8
_CALIBRATION_PATCHES = 128  # per image
# An adapted OWL's losses are per box. A view counts as this many more, so that one with few has no great gradient.
_BOXES_PER_VIEW = 3


class OwlHead(Head):
    def __init__(self, detector: Any, grid: Grid, classifier: Classifier, *, adapted: bool, cropped: bool) -> None:
        super().__init__()
        self.adapted = adapted
        self.class_head = detector.class_head
        self.box_head = detector.box_head
        self.classifier = classifier
        self.refiner = WhitenedLinear(detector.box_head.dense2.in_features, 4)
        self.box_offset = nn.Parameter(torch.zeros(4))
        self.cells = grid.cells.height * grid.cells.width
        frames = grid.frames()
        self.frames = nn.Buffer(frames, persistent=False)
        # One row for each patch, and on a turning canvas for each way.
        anchors = grid.each_way(lambda one: _anchors(detector, one, cropped=cropped)).flatten(0, 1)
        self.box_bias, self.origins, self.extents, self.tiled = (
            nn.Buffer(each.contiguous(), persistent=False) for each in anchors.split([4, 2, 2, 1], dim=1)
        )
        # Per patch, the box that its own must stay inside. The image's own edges set no limit.
        margin = _EDGE * (frames[:, 2:] - frames[:, :2])
        inner = frames + torch.cat([margin, -margin], dim=1)
        self.limits = nn.Buffer(
            torch.where(frames == frames[0], torch.tensor([-1e6, -1e6, 1e6, 1e6]), inner), persistent=False
        )

    @property
    def margins(self) -> Margins | None:
        return self.classifier.margins

    def frozen_logits(self) -> Callable[..., Tensor]:
        return copy.deepcopy(self.classifier).forward

    def float_layers(self) -> Iterable[nn.Module]:
        wide = self.class_head.dense0, self.box_head.dense0, self.box_head.dense1
        return set(self.modules()).difference(wide)

    def forward(self, features: Features) -> Predictions:
        patches = self._pretrained_heads(features["patches"], self._rows(features) if "way" in features else None)
        boxes = self._refined(patches)
        scores = self.classifier(patches).sigmoid()
        if len(self.frames) > self.cells:
            scores = scores * self._whole(patches["boxes"]).float()[..., None]
        return Predictions(boxes, scores, scores[:, 0, :1] * 0 + 1)

    def calibrate(self, features: Iterable[Features]) -> None:
        if self.refiner.fitted:  # by the run that this one goes on from, whose weights depend on it
            return
        raw, hidden = [], []
        generator = torch.Generator().manual_seed(0)
        for each in features:
            rows = torch.randperm(len(self.frames), generator=generator)[:_CALIBRATION_PATCHES].to(self.frames.device)
            patches = self._pretrained_heads(each["patches"][0, rows], self._rows(each)[0, rows])
            raw.append(patches["patches"])
            hidden.append(patches["hidden"])
        self.classifier.correction.fit(torch.cat(raw))
        self.refiner.fit(torch.cat(hidden))

    def prepare(self, features: Features, target: Target) -> Features:
        """The patches that matter, without a batch axis: matched, and described unless `projection` is trained."""
        raw, all_rows = features["patches"][0].float(), self._rows(features)[0]
        if self.adapted:
            return {"patches": raw, "rows": all_rows}
        with torch.no_grad():
            patches = self._pretrained_heads(raw, all_rows)
            whole = self._whole(patches["boxes"])
            logits = self.classifier.zero_shot(patches)
            probs = logits.sigmoid() * (self.classifier.kind == "text")
            matches = match(patches["boxes"], probs, whole, self.cells, target)
            duplicates = matches.pop("duplicates")
            kept = (matches["ious"] > 0) | (matches["box_weights"] > 0) | (self.classifier.kind != "text")
            kept[duplicates[:, 0]] = True
            kept[logits.amax(dim=1).topk(len(raw) // _LIKELIEST).indices] = True
            # The stride is counted over the rest alone, so it does not line up with the grid's columns.
            weights = torch.where(kept, 1, _THINNING * ((~kept).cumsum(0) % _THINNING == 1)) * whole
            (rows,) = torch.nonzero(weights, as_tuple=True)
            duplicates[:, 0] = torch.searchsorted(rows, duplicates[:, 0].contiguous())
        example = {name: tensor[rows] for name, tensor in matches.items()}
        example |= {"rows": all_rows[rows], "weights": weights[rows], "duplicates": duplicates}
        if raw.requires_grad or self.class_head.dense0.weight.requires_grad:
            return example | {"patches": raw[rows]}
        return example | {name: tensor[rows] for name, tensor in patches.items()}

    def losses(
        self, examples: Sequence[Features], targets: Sequence[Target], generators: Sequence[torch.Generator]
    ) -> dict[str, Loss]:
        """Each is a sum over the patches of a view, and a mean over the views, unless the encoder is adapted."""
        if self.adapted:
            views = [self._set_losses(each, target) for each, target in zip(examples, targets, strict=True)]
            count = sum(len(target.boxes) + _BOXES_PER_VIEW for target in targets)
            return {name: Loss(torch.stack([view[name] for view in views]).sum(), count) for name in views[0]}
        examples = [
            each if "boxes" in each else each | self._pretrained_heads(each["patches"], each["rows"])
            for each in examples
        ]
        masks = []
        for example, target in zip(examples, targets, strict=True):
            masks.append(target.loss_mask(example["boxes"].detach(), example["labels"], example["confidences"]))
            masks[-1][example["duplicates"].unbind(dim=1)] = False
        batch = {name: torch.cat([each[name] for each in examples]) for name in examples[0] if name != "hidden"}
        with torch.autocast(self.frames.device.type, enabled=False):
            logits = self.classifier(batch)
            classes = torch.arange(logits.shape[1], device=logits.device)
            gt_scores = (batch["labels"][:, None] == classes) * (batch["ious"] * batch["confidences"])[:, None]
            if self.margins:
                logits, gt_scores = self.margins(logits, gt_scores, batch)
            weights = torch.cat(masks) * batch["weights"][:, None]
            loss_cls = nn.functional.binary_cross_entropy_with_logits(logits, gt_scores, weights, reduction="sum")

            near = batch["box_weights"] > 0
            hidden = torch.cat([each["hidden"][each["box_weights"] > 0] for each in examples])
            errors = self._deltas({"hidden": hidden}) - _get_deltas(batch["boxes"][near], batch["gt_boxes"][near])
            loss_box_reg = (errors.square().sum(dim=1) * batch["box_weights"][near]).sum() / 2
        return {"loss_cls": Loss(loss_cls, len(examples)), "loss_box_reg": Loss(loss_box_reg, len(examples))}

    def _rows(self, features: Features) -> Tensor:
        """[B, R]: each patch's row in the buffers that place its box."""
        rows = torch.arange(len(self.frames), device=self.frames.device)[None]
        return rows + len(self.frames) * features["way"].long() if "way" in features else rows

    def _set_losses(self, example: Features, target: Target) -> dict[str, Tensor]:
        patches = self._pretrained_heads(example["patches"], example["rows"])
        with torch.autocast(self.frames.device.type, enabled=False):
            boxes, logits = self._refined(patches), self.classifier(patches)
            return set_losses(boxes, logits, self._whole(patches["boxes"]), self.frames, self.cells, target)

    def _pretrained_heads(self, patches: Tensor, rows: Tensor | None = None) -> Features:
        """What OWL's own layers make of `patches` [..., R, D], or of those `rows` of them. Always in float32."""
        corner, extent, bias, tiled = (
            each if rows is None else each[rows] for each in (self.origins, self.extents, self.box_bias, self.tiled)
        )
        class_head, box_head = self.class_head, self.box_head
        with torch.autocast(patches.device.type, enabled=False):
            patches = patches.float()
            embeddings = class_head.dense0(patches)
            hidden = box_head.gelu(box_head.dense1(box_head.gelu(box_head.dense0(patches))))
            centres, sides = (box_head.dense2(hidden) + bias).sigmoid().split([2, 2], dim=-1)
            return {
                "patches": patches,
                "embeddings": embeddings / (embeddings.square().sum(dim=-1, keepdim=True).sqrt() + 1e-6),
                "shifts": class_head.logit_shift(patches),
                "scales": class_head.elu(class_head.logit_scale(patches)) + 1,
                "hidden": hidden,
                "boxes": torch.cat([corner + (centres + half * sides) * extent for half in (-0.5, 0.5)], dim=-1),
                "tiled": tiled,
            }

    def _refined(self, patches: Features) -> Tensor:
        boxes = patches["boxes"]
        sides = boxes[..., 2:] - boxes[..., :2]
        move, growth = self._deltas(patches).split([2, 2], dim=-1)
        move, growth = move * sides, (growth.clamp(max=4).exp() - 1) * sides / 2
        return boxes + torch.cat([move - growth, move + growth], dim=-1)

    def _deltas(self, patches: Features) -> Tensor:
        """How far each box's centre moves, as a share of its sides, and the logarithm of how they grow."""
        return _BOX_GAIN * self.refiner(patches["hidden"]) + _BOX_OFFSET_GAIN * self.box_offset

    def _whole(self, boxes: Tensor) -> Tensor:
        room = torch.cat([boxes[..., :2] - self.limits[:, :2], self.limits[:, 2:] - boxes[..., 2:]], dim=-1)
        return room.amin(dim=-1) > 0


def _anchors(detector: Any, grid: Grid, *, cropped: bool) -> Tensor:
    """[R, 9]: each patch's box bias, the origin and the extent that its box is a share of, and 1 if it is in a tile."""
    frames, cells = grid.frames(), grid.cells.height * grid.cells.width
    views = len(frames) // cells
    bias, origins, extents = detector.compute_box_bias(*grid.cells), frames[:, :2], frames[:, 2:] - frames[:, :2]
    if cropped:  # boxes are shares of the model's own square, of which a view is a corner
        own = detector.config.vision_config.image_size
        side = own // grid.patch
        bias = grid.corner_of(detector.compute_box_bias(side, side).double().sigmoid()).logit().float()
        extents = extents * own / torch.tensor(grid.window[::-1])
        origins = origins + grid.drift(side).repeat(views, 1) * extents
    tiled = (torch.arange(len(frames)) >= cells).float()[:, None]
    return torch.cat([bias.repeat(views, 1), origins, extents, tiled], dim=1)


def _get_deltas(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2]
    move = (gt_boxes[:, :2] + gt_boxes[:, 2:] - boxes[:, :2] - boxes[:, 2:]) / (2 * sides)
    return torch.cat([move, ((gt_boxes[:, 2:] - gt_boxes[:, :2]) / sides).log()], dim=1)
