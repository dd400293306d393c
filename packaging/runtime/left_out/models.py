"""Stands in the runtime for the package of this name, which needs PyTorch."""

from .edition import needs_full

raise needs_full("An hf: target")
