"""Hugging Face's hub and its cache. What is cached is used without asking the network."""

from pathlib import Path

from ..errors import FsodError

# A model of transformers needs one file of each group.
_NEEDED = (("config.json",), ("model.safetensors", "pytorch_model.bin"), ("tokenizer.json", "merges.txt", "vocab.txt"))


def cached_file(repository: str, filename: str) -> Path | None:
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, filename)
    return Path(cached) if isinstance(cached, str) else None


def cached_folder(repository: str) -> Path | None:
    """Where a whole model is cached. Given a name instead, the hub's library calls out even for local files."""
    found = [next(filter(None, (cached_file(repository, name) for name in names)), None) for names in _NEEDED]
    return found[0].parent if found[0] and all(found) else None


def hub_file(repository: str, filename: str, remedy: str) -> Path:
    """The file in Hugging Face's own cache. `remedy` ends the message if it cannot be had."""
    import huggingface_hub

    try:
        return cached_file(repository, filename) or Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # the hub's transports share no base class
        raise FsodError(
            f"Cannot download https://huggingface.co/{repository}/resolve/main/{filename} "
            f"({type(error).__name__}). {remedy}"
        ) from error
