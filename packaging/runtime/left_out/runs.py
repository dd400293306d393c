"""Stands in the runtime for the package of this name, which needs PyTorch."""

from .edition import needs_full

raise needs_full("A run or a clip: target", "Or export the run there, and give REPO/TASK or FILE.onnx here.")
