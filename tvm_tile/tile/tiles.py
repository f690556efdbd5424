"""Tiles as kernel authors write them. Each method adds one primitive to the function being built."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import call
from tvm_tile.ops.typecheck import matches

from . import primitives
from .formulas import Elementwise, Formula, broadcast
from .merging import Combine, merged
from .numbers import check_dtype, number
from .parts import Part
from .primitives import emit, require_builder
from .reductions import emit_reduction
from .sources import Filled, Strided, as_window, check_shape
from .tracing import trace

Source: TypeAlias = "Filled | float | Elementwise | Callable[..., Expr]"
Shape: TypeAlias = int | Sequence[int]


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(tile: "AnyTile", other: Any) -> "AnyTile":
        tile.load(operation(tile, as_window(other)))
        return tile

    return method


class AnyTile(Elementwise):
    """What all tiles share: a shape, a dtype, and the source of their first value.

    Give a source that has a shape, as in `Tile(window)`, or a shape and a source, as in
    `Tile((64, 64), Filled(1))` and `Tile((64, 64), lambda i, j: ...)`. The default source is `Filled(0)`.
    """

    role: ClassVar[str]
    rank: ClassVar[int] = 2
    shape: tuple[int, ...]

    def __init__(
        self,
        shape: "Shape | Elementwise",
        source: "Source | None" = None,
        *,
        dtype: str | None = None,
        name: str | None = None,
    ) -> None:
        require_builder()
        shape, source = as_window(shape, self.rank), as_window(source, self.rank)
        if isinstance(shape, Elementwise):
            if source is not None:
                raise TypeError(f"{self.role}: give one source, and the dtype as dtype=...")
            source, shape = shape, shape.shape
        elif isinstance(shape, Filled) or tirx.is_buffer_var(shape):
            example = f"{self.role}(Strided(A, origin, shape))"
            raise TypeError(f"{self.role}: give a window, as in {example}, or a shape and a source")
        self.shape = check_shape(shape, (self.rank,))
        if dtype is not None:
            check_dtype(self.role, dtype)
        source = Filled() if source is None else source
        self.transposed = self._stores_transposed(source)
        value = self._value(source, dtype or "float32")
        self.dtype = dtype or ir.dtype_of(value)
        stored = self.shape[::-1] if self.transposed else self.shape
        scope = primitives.scope_for(self.role)
        self.tile: Buffer = ir.builder.alloc_buffer(stored, self.dtype, scope=scope, layout=None)
        ir.IRBuilder.name(name or self.role.lower(), self.tile)
        self._tirx_meta_owned_resources = [self.tile]  # TVMScript then names the buffer after the variable.
        emit(primitives.DECLARE[self.role], self.tile, value)

    def _stores_transposed(self, source: Source) -> bool:
        return False

    def _value(self, source: Source, dtype: str) -> Expr:
        """The expression for one element of `source`."""
        position = primitives.coordinates(self.rank)
        source = Filled(source) if isinstance(source, int | float) else as_window(source, self.rank)
        if isinstance(source, Formula):
            return broadcast(source, self.shape, self.spans)
        if isinstance(source, Filled):
            return source.element(dtype)
        if isinstance(source, Strided):
            self._check_window(source)
            return (source.T if self.transposed else source).element(*position)
        if isinstance(source, _Operand):
            source = source[:, :]
        if isinstance(source, TileView):
            if source.shape != self.shape:
                raise ValueError(
                    f"a view of shape {source.shape} does not match a {self.role} of {self.shape}"
                )
            return (source.T if self.transposed else source)[position]
        if isinstance(source, AnyTile):
            return source[position[-1:] if isinstance(source, ColumnWise) else position[: source.rank]]
        if not callable(source) or isinstance(source, tvm.ir.Expr):
            raise TypeError(
                f"{self.role}: source must be a number, a window, a tile, a formula or a function, "
                f"not {type(source).__name__}"
            )
        if not matches(source, Callable[[Any, Any], Any] if self.rank == 2 else Callable[[Any], Any]):
            raise TypeError(f"a {self.role}'s function takes {'(i, j)' if self.rank == 2 else '(i)'}")
        value = trace(f"a {self.role}'s function", source, *position)
        return number(self.role, value, dtype) if isinstance(value, int | float) else value

    def _check_window(self, window: Strided) -> None:
        if window.shape != self.shape:
            raise ValueError(f"a window of shape {window.shape} does not match a {self.role} of {self.shape}")

    @property
    def T(self) -> "TileView":
        """A view with rows and columns exchanged."""
        return self._whole().T

    def _whole(self) -> "TileView":
        if self.rank != 2:
            raise TypeError(f"a {self.role} has no views; only a matrix has")
        return TileView(Part(self.tile, transposed=self.transposed), self.shape)

    def __getitem__(self, position: Any) -> Any:
        """An element, as `tile[i, j]`, or a view, as `tile[a:b, c:d]`."""
        position = position if isinstance(position, tuple) else (position,)
        if any(isinstance(index, slice) for index in position):
            return self._whole()[position]
        if len(position) != self.rank:
            raise IndexError(f"a {self.role} is read at {'[i, j]' if self.rank == 2 else '[i]'}")
        return self.tile[position]

    def element(self, *position: Expr) -> Expr:
        return self[position]

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)

    def load(self, source: Source) -> None:
        """Give every element a new value, cast to the tile's dtype. A function may read this tile too."""
        emit(primitives.LOAD, self.tile, self._value(source, self.dtype))

    def store(self, target: Strided, value: "Source | None" = None, combine: Combine | None = None) -> None:
        """Write the tile, or `value(i, j)` for each of its elements, cast to the window's dtype.

        With `combine`, each value is merged atomically with what the array holds.
        """
        target = as_window(target, self.rank)
        if not isinstance(target, Strided):
            found = "a buffer" if tirx.is_buffer_var(target) else type(target).__name__
            raise TypeError(f"store: target must be a Strided window, not {found}")
        self._check_window(target)
        element = target.element(*primitives.coordinates(self.rank))
        stored = self._value(self if value is None else value, target.dtype)
        if combine is not None:
            stored = merged(stored, combine, target.dtype)
        emit(primitives.STORE, self.tile, element, stored)

    def cumsum(self, axis: int, carry: "AnyTile | None" = None, reverse: bool = False) -> Any:
        """A new tile of the sums along `axis`, up to and with each element. `scan` explains the rest."""
        from .scans import scan  # It makes tiles.

        self._refuse_bool("cumsum")
        return scan(self, lambda a, b: a + b, axis, carry, reverse)

    def _refuse_bool(self, name: str) -> None:
        if self.dtype == "bool":
            raise TypeError(f"{name}: a bool tile cannot hold a sum; make it with dtype='int32'")

    def print(self, label: str | None = None, where: Callable[..., Expr] | None = None) -> None:
        """Print a line for each element, or for those at which `where(i, j)` is true."""
        held = Tile(self) if self.role in primitives.READ_ONLY else self
        condition = ir.cast("bool", True if where is None else self._value(where, "bool"))
        emit(primitives.PRINT, held.tile, condition, label or self.tile.name.removesuffix("_tile"))

    def add_product(self, a: Elementwise, b: Elementwise) -> None:
        """Add `a @ b` to the tile, for tiles, views, windows and formulas. A Key acts as its transpose."""
        a, b = _as_operand("left", a, Query), _as_operand("right", b, Value)
        emit(primitives.PRODUCT, self.tile, a.tile, b.tile, a.transposed, b.transposed != (b.role == "Key"))


def _as_operand(side: str, source: Any, role: type[AnyTile]) -> AnyTile:
    source = as_window(source, 2)
    if not isinstance(source, Elementwise) or len(source.shape) != 2:
        raise TypeError(
            f"add_product: the {side} operand must be a matrix: a tile, a view, a window or a formula, "
            f"not {type(source).__name__}"
        )
    return source if isinstance(source, _Operand) else role(source)


class TileView(Elementwise):
    """`tile.T` or `tile[a:b, c:d]`. It is read-only, and shows the tile as it is when the view is used."""

    rank = 2

    def __init__(self, part: Part, shape: tuple[int, ...]) -> None:
        self.part, self.shape, self.dtype = part, shape, ir.dtype_of(part.tile)

    @property
    def T(self) -> "TileView":
        return TileView(self.part.T, self.shape[::-1])

    def __getitem__(self, position: Any) -> Any:
        """An element, as `view[i, j]`, or a smaller view."""
        position = position if isinstance(position, tuple) else (position,)
        if len(position) <= 2 and all(isinstance(index, slice) for index in position):
            spans = (*position, slice(None))[:2]
            rows, columns = map(_bounds, spans, self.shape)
            return TileView(self.part.moved(rows.start, columns.start), (len(rows), len(columns)))
        if len(position) != 2 or any(isinstance(index, slice) for index in position):
            raise IndexError("a matrix is read at [i, j], and a view of it is [a:b, c:d]")
        element = self.part.element(*position)
        if primitives.role_of(self.part.tile) == "Staged":
            return element
        return call(primitives.VIEW, element, *self.shape)

    def element(self, *position: Expr) -> Expr:
        return self[position]

    def store(self, target: Strided, value: "Source | None" = None, **options: Any) -> None:
        """Write the view, as `Tile.store` does."""
        target = as_window(target, self.rank)
        fits = isinstance(target, Strided) and target.shape == self.shape
        if self.part.transposed and fits and value is None:
            Tile(self.T).store(target.T, **options)  # The window turns, and no element changes threads.
        else:
            Tile(self).store(target, value, **options)

    def load(self, *_: Any) -> NoReturn:
        raise TypeError("a view is read-only; change its tile, or copy the view with Tile(view)")

    add_product = load

    def print(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a view cannot print; print part of its tile, as in print(where=lambda i, j: i < 2)")


def _bounds(span: slice, extent: int) -> range:
    """The rows or columns that a slice takes. As in Python, a negative bound counts from the end."""
    bounds = []
    for bound, default in (span.start, 0), (span.stop, extent):
        value = default if bound is None else ir.constant(bound)
        if value is None:
            raise IndexError("a view's bounds must be known at build time; read a Staged tile to move them")
        bounds.append(value + extent if value < 0 else value)
    start, stop = bounds
    if span.step is not None and ir.constant(span.step) != 1:
        raise IndexError("a view takes every row and column between its bounds, so it has no step")
    if not 0 <= start < stop <= extent:
        raise IndexError(f"a view's bounds {start}:{stop} must be in order, within an axis of {extent}")
    return range(start, stop)


class RowWise(AnyTile):
    """One value for each row of a tile, held by every thread that has a part of that row."""

    role = "RowWise"
    rank = 1
    spans = (0,)


class ColumnWise(AnyTile):
    """One value for each column of a tile, held by every thread that has a part of that column."""

    role = "ColumnWise"
    rank = 1
    spans = (1,)


class Tile(AnyTile):
    """A read-write matrix, spread over the registers of a block's threads."""

    role = "Tile"

    def row_max(self, into: RowWise | None = None, valid: Expr | None = None) -> Any:
        """The largest element of each row, as a new RowWise, or else merged into `into`."""
        return self._max(1, into, valid)

    def row_sum(self, into: RowWise | None = None, valid: Expr | None = None) -> Any:
        """The sum of each row, as a new RowWise, or else added to `into`."""
        self._refuse_bool("row_sum")
        return self._reduce(1, lambda a, b: a + b, 0, into, valid)

    def column_max(self, into: ColumnWise | None = None, valid: Expr | None = None) -> Any:
        """The largest element of each column, as a new ColumnWise, or else merged into `into`."""
        return self._max(0, into, valid)

    def column_sum(self, into: ColumnWise | None = None, valid: Expr | None = None) -> Any:
        """The sum of each column, as a new ColumnWise, or else added to `into`."""
        self._refuse_bool("column_sum")
        return self._reduce(0, lambda a, b: a + b, 0, into, valid)

    def _max(self, axis: int, into: AnyTile | None, valid: Expr | None) -> AnyTile | None:
        if self.dtype == "bool":
            return self._reduce(axis, tirx.Or, False, into, valid)
        is_unbounded = "float" in self.dtype and self.dtype != "float8_e4m3fn"
        least = -math.inf if is_unbounded else tirx.min_value(self.dtype)
        return self._reduce(axis, tirx.max, least, into, valid)

    def _reduce(
        self,
        axis: int,
        merge: Callable[[Expr, Expr], Expr],
        identity: Expr,
        into: AnyTile | None,
        valid: Expr | None,
    ) -> AnyTile | None:
        vector = RowWise if axis == 1 else ColumnWise
        result = vector(self.shape[1 - axis], Filled(identity), dtype=self.dtype) if into is None else into
        emit_reduction(axis, [result], [self], lambda a, b: [merge(a[0], b[0])], valid)
        return result if into is None else None  # TVMScript takes no value from a statement.


class BounceTile(Tile):
    """A Tile whose rows are to be reduced, so that by default each stays within one warp."""

    role = "BounceTile"


class _Operand(AnyTile):
    def _stores_transposed(self, source: Source) -> bool:
        # Copies keep the order of memory, and the product reads across it.
        if isinstance(source, Strided):
            return source.order == "column"
        if isinstance(source, TileView):
            return source.part.transposed
        return isinstance(source, _Operand) and source.transposed

    def element(self, *position: Expr) -> Expr:
        return self._whole()[position]


class Query(_Operand):
    """A product's left operand, of shape (rows, depth). Read-only."""

    role = "Query"


class Key(_Operand):
    """A right operand of shape (columns, depth), which acts as its transpose. Read-only."""

    role = "Key"


class Value(_Operand):
    """A right operand of shape (depth, columns). Read-only."""

    role = "Value"


class Staged(AnyTile):
    """A read-only matrix that a pipeline loads ahead, as it does operands. Functions read it at any position.

    It holds what an operand is computed from, such as packed weights.
    """

    role = "Staged"
