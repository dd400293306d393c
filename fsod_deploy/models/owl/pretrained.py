"""An OWL checkpoint, through transformers: from the hub or from a folder, whole or not at all."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors import SafetensorError

from ...errors import FsodError
from ...progress import log
from ..identity import tensors_key
from ..interface import BaseWeights
from ..quiet import quiet_loading
from .variants import VARIANTS

_PROMPT = "a photo of a {}"


class Pretrained:
    def __init__(self, name: str, weights: str | None) -> None:
        self.variant = variant = VARIANTS[name]
        if weights == "imagenet":
            raise FsodError(f"--weights imagenet is for Detic. Leave it out for {name}, or give a model folder.")
        source = "official" if weights in (None, "official") else str(Path(weights or "").expanduser().absolute())
        self._place = str(variant.hub.cached_folder() or variant.hub.name) if source == "official" else source
        if source != "official" and not (Path(source) / "config.json").is_file():
            raise FsodError(
                f"{source} is not a folder with a config.json. For {name}, --weights takes a copy of "
                f"{variant.hub.name}, or a folder written by save_pretrained."
            )
        config = self._fetch(transformers.AutoConfig)
        found = config.model_type, getattr(getattr(config, "vision_config", None), "patch_size", None)
        if found != (variant.kind, variant.patch):
            fitting = [other for other, each in VARIANTS.items() if (each.kind, each.patch) == found]
            advice = f"Pass --model {fitting[0]}." if fitting else f"Give a copy of {variant.hub.name}."
            raise FsodError(f"{self._place} holds a model of type {found[0]}, and not {name}. {advice}")
        self.model, report = self._fetch(
            transformers.AutoModelForZeroShotObjectDetection, dtype=torch.float32, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise FsodError(
                f"{self._place} lacks {len(missing)} tensors, such as {min(missing)}. Give a whole detector."
            )
        self.towers = getattr(self.model, variant.kind)

        digest = hashlib.sha256()
        for _, parameter in sorted(self.model.named_parameters()):
            digest.update(parameter.detach().contiguous().numpy().data)
        self.base = BaseWeights(source, digest.hexdigest(), tensors_key(self.model.parameters()))

    def __deepcopy__(self, memo: object) -> "Pretrained":
        """Copies of a network share its text encoder."""
        return self

    @torch.no_grad()
    def encode_text(self, phrases: Sequence[str]) -> NDArray[np.float32]:
        tokenizer = self._fetch(transformers.AutoTokenizer)
        if len(tokenizer) <= len(
            tokenizer.all_special_tokens
        ):  # without its files, transformers makes an empty tokenizer
            raise FsodError(f"{self._place} has no tokenizer. Copy in its files, or pass --class-vectors.")
        longest = self.model.config.text_config.max_position_embeddings
        prompts = [_PROMPT.format(phrase) for phrase in phrases]
        tokens = tokenizer(prompts, padding="max_length", max_length=longest, truncation=True, return_tensors="pt")
        for phrase, ids in zip(phrases, tokenizer(prompts, verbose=False)["input_ids"], strict=True):
            if len(ids) > longest:
                log.warning(
                    "OWL reads %d tokens, so the end of %r is lost. A recipe's prompts can shorten it.", longest, phrase
                )
        chunks = zip(tokens["input_ids"].split(256), tokens["attention_mask"].split(256), strict=True)
        pooled = torch.cat([self.towers.text_model(ids, mask).pooler_output for ids, mask in chunks])
        return self.towers.text_projection(pooled).numpy()

    @quiet_loading()
    def _fetch(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(
                self._place, revision=self.variant.hub.revision, trust_remote_code=False, **options
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = str(error).strip().splitlines()[0]
            if Path(self._place).is_absolute():
                raise FsodError(f"{self._place} cannot be loaded ({cause}). Give a whole copy of the model.") from None
            raise FsodError(
                f"{self._place} cannot be downloaded ({cause}). Fetch https://huggingface.co/{self._place} "
                "another way, and pass its folder with --weights."
            ) from None
