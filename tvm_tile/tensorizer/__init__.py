"""Rewrite ordinary TensorIR as tile kernels: read its loops, fuse them, and call `T.tt.compute`."""

from .rewrite import Tensorize, tensorize

__all__ = ["Tensorize", "tensorize"]
