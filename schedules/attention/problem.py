"""The arrays and the options of one attention."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.operands import clamped_entry
from tvm_tile.schedules.common.user_functions import Function

from .sizes import Sizes

if TYPE_CHECKING:
    from .op import Attention


@dataclass(frozen=True)
class Problem:
    """A call as its kernels see it, with buffers for views and with functions that can be called."""

    call: "Attention"
    """The options are read from here."""
    sizes: Sizes
    scale: Expr
    score_mod: Function | None
    mask_mod: Function | None
    Q: Buffer
    K: Buffer
    V: Buffer
    mask: Buffer | None = None
    sinks: Buffer | None = None
    kv_lengths: Buffer | None = None
    q_offsets: Buffer | None = None
    kv_offsets: Buffer | None = None
    page_table: Buffer | None = None
    seed: Buffer | None = None
    k_scale: Buffer | None = None
    v_scale: Buffer | None = None

    @property
    def is_additive(self) -> bool:
        return self.mask is not None and ir.dtype_of(self.mask) != "bool"

    @property
    def empty_value(self) -> float:
        """The output of a row with no key."""
        return math.nan if self.call.empty_rows == "nan" and self.sinks is None else 0.0

    def mask_entry(self, *position: Expr) -> Expr:
        """The mask at (b, h, i, j)."""
        assert self.mask is not None
        return clamped_entry(self.mask, position)

    def mask_keeps(self, entry: Expr) -> Expr:
        if not self.is_additive:
            return entry
        dtype = "float64" if ir.dtype_of(entry) == "float64" else "float32"
        return ir.cast(dtype, entry) != ir.cast(dtype, -math.inf)
