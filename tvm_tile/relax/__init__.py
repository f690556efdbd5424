"""Send a Relax model's matmuls, attention, softmax and norms to the tile kernels."""

from .dispatch_pass import DispatchTileKernels

__all__ = ["DispatchTileKernels"]
