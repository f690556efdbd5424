"""Import an ONNX model into Relax. This imports onnx."""

from .model import from_onnx

__all__ = ["from_onnx"]
