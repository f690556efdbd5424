"""The kernels whose proxies are reported, and the goals for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

import tvm_tile as tt
from tvm_tile.runtime import Runner, trace
from tvm_tile.schedules import AttentionPlan
from tvm_tile.toolchain.report import KernelReport

TENSOR_CORE = {"wmma": "HMMA", "mma": "HMMA", "wgmma": "HGMMA"}


def kernels(
    target: Any, op: Any, *shapes: tuple[int, ...], dtype: str = "float16", **options: Any
) -> list[KernelReport]:
    """The reports of all that an array call would launch on aligned arrays of these shapes.

    `target` may be just an architecture, as for the arrays of a card that has it.
    """
    target = Runner(arch=target, simulate=True).target if isinstance(target, str) else target
    functions = trace(target, op, *(np.empty(shape, dtype) for shape in shapes), **options)
    return [each for function in functions for each in tt.report(tvm.tirx.build(function, target)).kernels]


@dataclass(frozen=True)
class Case:
    op: str
    engine: str
    tile: tuple[int, int, int]
    """Rows, columns and depth of a matmul. Rows, keys and head dim of attention."""
    warps: int
    dtype: str = "float16"
    limit: int | None = None
    """The most instructions for its main loop: Triton 3.6's count, or for WMMA the project's goal."""
    plan: AttentionPlan | None = None
    """None for the default plan."""

    @property
    def arch(self) -> str:
        return "sm_90a" if self.engine == "wgmma" else "sm_80"

    def kernel(self) -> KernelReport:
        shapes = [(4096, 4096)] * 2 if self.op == "matmul" else [(4, 16, 4096, self.tile[2])] * 3
        options = {"engine": self.engine, "plan": self.plan}
        (kernel,) = kernels(self.arch, getattr(tt, self.op), *shapes, dtype=self.dtype, **options)
        return kernel


CASES = [
    Case("matmul", "wmma", (128, 128, 32), 4, limit=160),
    Case("matmul", "wmma", (128, 128, 32), 4, "bfloat16", limit=160),
    Case("matmul", "mma", (128, 128, 32), 4, limit=133),
    Case("matmul", "wgmma", (128, 256, 64), 8, limit=86),
    Case("attention", "wmma", (64, 32, 128), 4),
    Case("attention", "mma", (128, 64, 128), 8, limit=508),
    Case("attention", "wgmma", (128, 64, 128), 8, limit=336, plan=AttentionPlan("wgmma", 128, 64, (8, 1), 2)),
    Case("attention", "wgmma", (128, 128, 128), 8),
]
