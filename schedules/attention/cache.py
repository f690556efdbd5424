"""A step's tiles of K and V as operands. They may be float8 with scales, and V may be columns of K."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.tile.primitives import accumulator_dtype

from .key_ranges import Keys

_LEAST_BYTES = 32
"""A row in shared memory is a multiple of this."""


class CacheTiles:
    """One KV head's keys from `first` on. Make it in the pipeline, and call `key` before `value`."""

    def __init__(self, keys: Keys, head: Expr, first: Expr, depth: int, width: int) -> None:
        self.keys, self.head, self.first, self.depth, self.width = keys, head, first, depth, width
        self.problem, self.dtype = keys.problem, ir.dtype_of(keys.problem.Q)
        self._start = self.problem.call.v_start
        if self._start is None:
            self._k, self._v = keys.windows(head, first, self._loaded(depth), self._loaded(width))
        else:
            columns = self._loaded(max(depth, self._start + width))
            _, window = keys.windows(head, first, columns, columns)  # It ends with the sequence, as V must.
            # float8 is loaded ahead as it is, since the copy units cannot convert it.
            source = tt.Staged(window, name="kv_bytes") if self._is_float8 else window
            self._both = tt.Staged(source, dtype=self.dtype, name="kv")

    @property
    def _is_float8(self) -> bool:
        return ir.dtype_of(self.problem.K) != self.dtype

    def _loaded(self, columns: int) -> int:
        return int(op.ceildiv(columns, _LEAST_BYTES)) * _LEAST_BYTES if self._is_float8 else columns

    def key(self) -> tt.Key:
        if self._start is not None:
            return tt.Key(self._both[:, : self.depth], name="k")
        if self._is_float8:
            return tt.Key(tt.Staged(self._k, name="k_bytes")[:, : self.depth], dtype=self.dtype, name="k")
        return tt.Key(self._k, name="k")

    def value(self) -> tt.Value:
        if self._start is not None:
            source = self._both[:, self._start : self._start + self.width]
        elif self._is_float8:
            source = tt.Staged(self._v, name="v_bytes")[:, : self.width]
        else:
            return tt.Value(self._v, name="v")
        scales = self.problem.v_scale
        if scales is None or is_one_for_all_keys(self.keys, scales):
            return tt.Value(source, dtype=self.dtype, name="v")

        def scaled(i: Expr, j: Expr) -> Expr:
            scale = _scale_of(self.keys, scales, self.head, self.first + i)
            # Past the sequence's end a scale may be NaN.
            scale = tt.where(i < self.keys.count - self.first, scale, 0)
            return ir.cast(ir.dtype_of(scale), source[i, j]) * scale

        return tt.Value(source.shape, scaled, dtype=self.dtype, name="v")

    def scale_products(self, products: tt.BounceTile) -> None:
        """K's scales meet its products with Q, so K itself is widened exactly."""
        if (scales := self.problem.k_scale) is None:
            return
        if is_one_for_all_keys(self.keys, scales):
            products *= head_scale(self.keys, scales, self.head)
        else:
            products *= tt.ColumnWise(
                self.keys.size, lambda j: _scale_of(self.keys, scales, self.head, self.first + j)
            )


def is_one_for_all_keys(keys: Keys, scales: Buffer) -> bool:
    """Whether a sequence has one scale for each head, which can then wait until the sums are made."""
    entries, _, length = map(ir.constant, [1, 1, 1, *scales.shape][-3:])
    return length == 1 and (keys.problem.page_table is None or entries == 1)


def head_scale(keys: Keys, scales: Buffer, head: Expr) -> Expr:
    scale = _scale_of(keys, scales, head, 0)
    return tirx.if_then_else(keys.count > 0, scale, ir.cast(ir.dtype_of(scale), 1))


def _scale_of(keys: Keys, scales: Buffer, head: Expr, key: Expr) -> Expr:
    scale = op.clamped_entry(scales, keys.origin(head, key))
    return ir.cast(accumulator_dtype(ir.dtype_of(keys.problem.Q)), scale)
