"""One reduction's walk along an axis."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments, OpDef, call

from .primitives import LARGEST_CLUSTER, check_counts, emit
from .sources import Strided, coordinate
from .values import ScriptValue, as_now


def _check_walk(args: Arguments) -> None:
    check_counts(args)
    for name in ("threads", "vector", "outputs", "cluster"):
        if args[name] & (args[name] - 1):
            raise ValueError(f"{name} must be a power of two, not {args[name]}")
    if args.perpendicular and args.outputs < args.vector:
        raise ValueError(f"a vector spans {args.vector} outputs, but outputs is {args.outputs}")
    if args.cluster > min(LARGEST_CLUSTER, args.threads):
        raise ValueError(f"cluster must be at most threads and {LARGEST_CLUSTER}, not {args.cluster}")


REDUCE_RANGE = (
    OpDef("tt.reduce_range", "Spread a kernel's tiles over its threads for a walk along an axis.")
    .option("outputs", int)
    .option("threads", int)
    .option("vector", int)
    .option("perpendicular", bool)
    .option("cluster", int, default=1)
    .validate(_check_walk)
    .op()
)


def strides_of(buffer: Buffer) -> list[Expr]:
    """A buffer's strides in elements, as int64, whether or not it declares them."""
    if len(buffer.strides):
        return [ir.i64(stride) for stride in buffer.strides]
    strides = [ir.i64(1)]
    for extent in reversed(list(buffer.shape)[1:]):
        strides.insert(0, strides[0] * ir.i64(extent))
    return strides[: len(buffer.shape)]


class ReduceRange(ScriptValue):
    """A block's walk along `axis` of `buffer`, from `origin` to `end`, for `outputs` results along `across`.

    `threads` threads share each result, and each reads `vector` elements at once. If `across` is the
    contiguous axis the walk is perpendicular: a vector spans results, not coordinates. Indices count
    vectors in memory, and coordinates count elements along `axis`. In step n, thread t of the first
    result reads the vector `index_start + (n * threads + t) * index_step`.

    With `cluster`, those threads are dealt out to that many blocks, which hold each tile between them.
    """

    def __init__(
        self,
        buffer: Buffer,
        origin: Sequence[Expr],
        *,
        axis: int,
        across: int,
        outputs: int,
        threads: int = 32,
        vector: int = 1,
        end: Expr | None = None,
        cluster: int = 1,
    ) -> None:
        *origin, end = as_now([*origin, end])
        first = Strided(buffer, origin, (outputs, 1), axes=(across, axis))
        self.buffer, self.origin, self.axes = buffer, [*map(coordinate, origin)], first.axes
        self.threads, self.vector, self.cluster = threads, vector, cluster
        self.perpendicular = first.order == "column"
        self.lay_out_threads(outputs, threads, vector, self.perpendicular, cluster)
        length = ir.i32(buffer.shape[self.axes[1]])
        self.coordinate_start = self.origin[self.axes[1]]
        self.coordinate_end = length if end is None else tirx.min(ir.i32(end), length)
        self.coordinate_step = threads if self.perpendicular else threads * vector
        self._end: Expr = None if end is None else ir.i32(end)
        self._each = 1
        self.shape = (outputs, self.coordinate_step)

    @staticmethod
    def lay_out_threads(
        outputs: int, threads: int, vector: int, perpendicular: bool = False, cluster: int = 1
    ) -> None:
        """Deal the kernel's tiles out to its threads as a range does, in a kernel that walks none."""
        # Outside a kernel the range is only its five values, and the call only checks them.
        declare = emit if ir.IRBuilder.is_in_scope() else call
        declare(REDUCE_RANGE, outputs, threads, vector, perpendicular, cluster)

    @property
    def index_start(self) -> Expr:
        terms = zip(self.origin, strides_of(self.buffer), strict=True)
        return ir.simplify(sum(ir.i64(index) * stride for index, stride in terms) // self.vector)

    @property
    def index_step(self) -> Expr:
        stride = strides_of(self.buffer)[self.axes[1]]
        return ir.simplify(stride // self.vector) if self.perpendicular else stride

    def steps(self, each: int = 1) -> Any:
        """The loop over the walk's steps, or over groups of `each` steps."""
        count = tirx.ceildiv(self.coordinate_end - self.coordinate_start, self.coordinate_step * each)
        self._each = each
        # Unrolling keeps several loads in flight.
        return ir.builder.serial(0, count, annotations={"pragma_unroll": max(1, 4 // each)})

    def coordinate(self, step: Expr, column: Expr) -> Expr:
        """Where along the axis a column of a step's window lies."""
        return self.coordinate_start + step * self.coordinate_step + column

    def window(self, step: Expr, fill: float | Expr = 0, steps: int = 1) -> Strided:
        """What `steps` steps read, from `step` on: a row for each result, with `fill` past the end."""
        origin = list(self.origin)
        start = origin[self.axes[1]] = self.coordinate(step, 0)
        # A window that cannot cross `end` need not test for it, and can then load whole vectors.
        may_cross = self._end is not None and not (
            steps == 1
            and ir.proves((self._end - self.coordinate_start) % (self._each * self.coordinate_step) == 0)
        )
        valid = (None, self._end - start if may_cross else None)
        shape = (self.shape[0], steps * self.coordinate_step)
        return Strided(self.buffer, origin, shape, axes=self.axes, valid=valid, fill=fill)
