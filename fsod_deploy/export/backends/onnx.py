"""`--format onnx`: the graphs as they are, for ONNX Runtime."""

from typing import ClassVar

from .interface import TritonBackend


class OnnxBackend(TritonBackend):
    name = "onnx"
    fast_on: ClassVar = {"fp16": "cuda", "int8": "cpu"}
