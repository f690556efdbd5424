"""Move matrices with Hopper's tensor memory accelerator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import ALIGNMENT, Arrays, RowAxes, Window
from tvm_tile.engines.instructions import ptx
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Code, Expr
from tvm_tile.tile.merging import Combine
from tvm_tile.tile.reduce_range import strides_of

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
PREFETCH = "cp.async.bulk.prefetch.tensor.{}d.L2.global.tile"
STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.tile.bulk_group"
REDUCE = "cp.reduce.async.bulk.tensor.{}d.global.shared::cta.{}.tile.bulk_group"
SWIZZLES = {32: 1, 64: 2, 128: 3}
"""The driver's CUtensorMapSwizzle for a panel's width in bytes."""
NOT_INTERLEAVED = 0
L2_PROMOTION_128B = 2
FILL_WITH_ZEROS = 0
STRIDE_LIMIT = 2**40
BOTH_BLOCKS = 0b11
TFLOAT32 = 11
"""The driver's CUtensorMapDataType for float32 that is rounded to tf32 as it is loaded."""


def _axes(array: ir.Buffer, rows: RowAxes) -> list[int]:
    """An array's axes as a map lists them. A box is laid out along the earlier ones first."""
    *others, last = range(len(array.shape))
    return [last, *sorted(others[::-1], key=lambda axis: axis != rows.inner)]


@dataclass(frozen=True)
class Box:
    """A tensor map that moves a window one panel at a time."""

    window: Window
    rows: RowAxes
    tensor_map: Expr
    clips: Expr
    """Whether the array's own edges, which are all that TMA knows, clip the window as it should be."""
    combine: Combine | None = None

    @property
    def always_clips(self) -> bool:
        return ir.proves(self.clips)

    def _coordinates(self, i: Expr, j: Expr) -> list[Expr]:
        indices = self.window.origin()
        for axis, stride in enumerate(strides_of(self.window.array)[:-1]):
            if axis == self.rows.outer:
                indices[axis] += i // self.rows.count
            elif axis != self.rows.inner:
                indices[axis] = tirx.Select(stride > 0, indices[axis], 0)
        indices[-1] += j
        return [indices[axis] for axis in _axes(self.window.array, self.rows)]

    def load(self, target: Expr, i: Expr, j: Expr, barrier: Expr, multicast: bool) -> Expr:
        instruction = LOAD.format(len(self.window.array.shape))
        operands = (
            tirx.address_of(target),
            tirx.address_of(self.tensor_map),
            *self._coordinates(i, j),
            barrier,
        )
        if multicast:
            return ptx(f"{instruction}.multicast::cluster", *operands, ir.cast("uint16", BOTH_BLOCKS))
        return ptx(instruction, *operands)

    def prefetch(self, i: Expr, j: Expr) -> Expr:
        """Bring a panel into the L2 cache."""
        instruction = PREFETCH.format(len(self.window.array.shape))
        return ptx(instruction, tirx.address_of(self.tensor_map), *self._coordinates(i, j))

    def store(self, source: Expr, i: Expr, j: Expr) -> Expr:
        rank = len(self.window.array.shape)
        instruction = REDUCE.format(rank, self.combine) if self.combine else STORE.format(rank)
        return ptx(
            instruction, tirx.address_of(self.tensor_map), *self._coordinates(i, j), tirx.address_of(source)
        )


class TensorMaps:
    """The tensor maps of one variant of a kernel, which its host code encodes before each launch."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.maps: dict[Any, Expr] = {}
        self.host: list[Code] = []
        self._encoders: dict[Expr, Callable[..., Code]] = {}

    def box(
        self,
        window: Window,
        shape: tuple[int, ...],
        storage: Shared,
        rows: int,
        tf32: bool = False,
        combine: Combine | None = None,
    ) -> Box | None:
        """A map for `rows` rows at a time of a window of `shape`, unless TMA cannot address it."""
        array, along = window.array, window.row_axes()
        if along is None or rows % along.count or len(array.shape) > 5 or rows > 256 or storage.nbytes % 128:
            return None
        extents, strides = [ir.i64(extent) for extent in array.shape], strides_of(array)
        needs = [
            *(extent > 0 for extent in extents),
            *(
                tirx.any(strides[axis] > 0, extents[axis] == 1)
                for axis in (along.outer, along.inner)
                if axis is not None
            ),
        ]
        if not (window.has_vectors(self.arrays, 1, storage.chunk) and self.arrays.is_aligned(array, *needs)):
            return None
        # Only to round or to merge must TMA know what the bits mean.
        dtype = ir.dtype_of(array) if combine else f"uint{8 * storage.itemsize}"
        dtype = "tfloat32" if tf32 else dtype
        key = array, along, rows, storage.panel, storage.swizzled, dtype
        if key not in self.maps:
            self.maps[key] = ir.builder.handle("tensormap")
            ir.IRBuilder.name(ir.identifier(array.name) + "_map", self.maps[key])
            encode = partial(self._encode, array=array, along=along, storage=storage, dtype=dtype)
            self._encoders[self.maps[key]] = encode
            self.host.append([tirx.Bind(self.maps[key], _new_map()), encode(self.maps[key], rows=rows)])
        clips = [
            tirx.any(window.valid(axis) >= shape[axis], window.valid(axis) == window.left(axis))
            for axis in (0, 1)
            if not window.proves(window.valid(axis) == window.left(axis))
        ]
        return Box(window, along, self.maps[key], ir.all_of(clips), combine)

    def shortened(self, box: Box, rows: Expr) -> Expr:
        """A box's map for fewer rows. If they are 0 it is not used, and costs the host nothing."""
        key = box.tensor_map, "short"
        if key not in self.maps:
            self.maps[key] = short = ir.builder.handle("tensormap")
            ir.IRBuilder.name(ir.identifier(box.window.array.name) + "_short_map", short)
            own = ir.Var("own", short.ty)
            addresses = [tirx.reinterpret("uint64", each) for each in (own, box.tensor_map)]
            self.host += [
                tirx.Bind(own, _new_map()),
                ir.when(rows > 0, self._encoders[box.tensor_map](own, rows=rows)),
                tirx.Bind(short, tirx.reinterpret(short.ty, tirx.Select(rows > 0, *addresses))),
            ]
        return self.maps[key]

    def _encode(
        self, tensor_map: Expr, array: ir.Buffer, along: RowAxes, rows: Expr, storage: Shared, dtype: str
    ) -> Code:
        extents, steps = [ir.i64(array.shape[-1])], []
        reach = extents[0] * storage.itemsize
        outer = _axes(array, along)[1:]
        for extent, stride in ((array.shape[axis], strides_of(array)[axis]) for axis in outer):
            # A broadcast axis, or one of length 1, has no stride of its own. The driver's rule is that each
            # stride spans the axes inside it.
            moves = tirx.all(stride > 0, extent > 1)
            extents.append(tirx.Select(moves, ir.i64(extent), ir.i64(1)))
            spanning = tirx.min(reach, ir.i64(STRIDE_LIMIT - ALIGNMENT))
            steps.append(tirx.Select(moves, stride * storage.itemsize, spanning))
            reach = tirx.max(reach, tirx.Select(moves, stride * storage.itemsize * ir.i64(extent), ir.i64(0)))
        lengths = {along.outer: rows // along.count, along.inner: along.count}
        box = [storage.panel, *(lengths.get(axis, 1) for axis in outer)]
        element_strides = [1 for _ in box]
        sizes = *extents, *steps, *box, *element_strides
        swizzle = SWIZZLES[storage.panel * storage.itemsize] if storage.swizzled else 0
        options = [NOT_INTERLEAVED, swizzle, L2_PROMOTION_128B, FILL_WITH_ZEROS]
        if dtype == "tfloat32":
            options.append(TFLOAT32)
            dtype = "float32"
        head = tensor_map, dtype, len(box), self.arrays.pointer(array)
        return tirx.call_packed("runtime.cuTensorMapEncodeTiled", *head, *sizes, *options)


def _new_map() -> Expr:
    return tirx.tvm_stack_alloca("tensormap", 1)


def fence() -> Expr:
    """Make this thread's writes to shared memory visible to TMA and wgmma."""
    return ptx("fence.proxy.async.shared::cta")
