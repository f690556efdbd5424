"""What an engine is: where it keeps each tile, and how it schedules each primitive."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import gcd, prod
from typing import Any, ClassVar, Protocol

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.errors import Unsupported
from tvm_tile.kernel.tree import Kernel, TileInfo
from tvm_tile.ops import Arguments, AttrKey
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.parts import Part
from tvm_tile.toolchain.archs import OLDEST, capability

from . import operand_rewrites as rewrites
from .addressing import Arrays
from .column_layouts import column_layout
from .intrinsics import Product
from .layout import Layout
from .storage import Dense, Registers, Shared, Storage

__all__ = [
    "FLOAT8",
    "HALVES",
    "SCHEDULE",
    "Arranged",
    "Arrangement",
    "CudaEngine",
    "Engine",
    "Unsupported",
    "Variant",
    "product_of",
]

HALVES = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
MOST_SUMS = 128
"""A tile that would give each thread more elements than this is shared across warps, if any are spare."""


@dataclass
class Arrangement:
    """An engine's choices for one kernel."""

    warps: tuple[int, int] = (1, 1)
    """How many warps share a tile's rows, and how many its columns."""
    storage: dict[str, Storage] = field(default_factory=dict)
    cluster: int = 1
    """How many blocks, each with those warps, hold a tile between them."""
    capability: int = 0
    """Of a GPU, such as 90."""

    @property
    def threads(self) -> int:
        return 32 * prod(self.warps)

    def layout(self, name: str) -> Layout:
        storage = self.storage[name]
        assert isinstance(storage, Registers), f"{name} is not in registers"
        return storage.layout


@dataclass(frozen=True)
class Arranged:
    """A kernel with its engine's choices."""

    kernel: Kernel
    engine: "Engine"
    arrangement: Arrangement
    calls: dict[str, Expr]
    """The call of each primitive, by the name of its block."""


@dataclass(frozen=True)
class Variant:
    """A kernel's code for arrays of one alignment, ready for TVM's code generators."""

    code: Stmt
    host: Code = None
    """What runs before each launch."""
    shared_bytes: int = 0
    slots: Mapping[str, int] = field(default_factory=dict)
    """How many copies of each tile are in shared memory."""


class ScheduleStep(Protocol):
    """Tensorizes the block of one call. It gives False to leave the block to run element by element."""

    def __call__(self, sch: Any, block: Any, args: Arguments, arrangement: Arrangement, /) -> bool: ...


def SCHEDULE(engine: str) -> AttrKey[ScheduleStep]:
    """How an engine schedules a primitive."""
    return AttrKey(f"tt.schedule.{engine}", ScheduleStep)


def product_of(args: Arguments, m: int, n: int, k: int) -> Product:
    """A piece of a `tt.product` call."""
    c, a, b = map(ir.dtype_of, (args.c, args.a, args.b))
    return Product(m, n, k, (c, a, b), args.transpose_a, args.transpose_b)


class Engine:
    name: ClassVar[str]
    tensor_cores: ClassVar[bool] = False
    reads_anywhere: ClassVar[bool] = False
    """Whether a step may read any element of any tile, as it may when one thread holds them all."""
    checks_freely: ClassVar[bool] = True
    """Whether a kernel that can fail with a message multiplies as fast as one that cannot."""

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        """Raise Unsupported unless it can multiply `dtype` on `target`. None is a kernel with no product."""
        raise NotImplementedError

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        """Choose each tile's storage, adding any steps that this takes, or raise Unsupported."""
        raise NotImplementedError

    def holds(self, kernel: Kernel, part: Part, shape: tuple[int, ...]) -> bool:
        """Whether a step of `shape` finds each element of part of a Tile in the thread that needs it."""
        return False

    def prepare(self, kernel: Kernel) -> Kernel:
        """Rewrite or refuse the typed steps of a scheduled kernel, once for all its variants."""
        return kernel

    def pipeline(self, arranged: Arranged, arrays: Arrays, target: Any) -> Variant:
        """Emit the kernel's steps, with the stages, copies and barriers that run them."""
        raise NotImplementedError


class CudaEngine(Engine):
    """An engine whose tiles are repeats of one warp's `atom`, and whose operands are in shared memory."""

    dtypes: ClassVar[tuple[str, ...]]
    oldest_arch: ClassVar[str] = OLDEST
    swizzled: ClassVar[bool] = False
    register_operands: ClassVar[bool] = False
    """Whether a Query that is computed from tiles can stay in registers."""
    transposes: ClassVar[tuple[str, ...] | None] = None
    """The dtypes that it can read across the depth, if not all."""
    slices: ClassVar[bool] = False
    """Whether its rule for the product takes `a_origin`, `b_origin` and `depth`."""
    reads_shared: ClassVar[bool] = False
    """Whether its instructions read shared memory themselves, in the background and without rounding."""

    def atom(self, kernel: Kernel) -> Layout:
        raise NotImplementedError

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        if target.kind.name != "cuda":
            raise Unsupported(f"it runs on a GPU, and the target is {target.kind.name!r}")
        if capability(str(target.arch)) < capability(self.oldest_arch):
            raise Unsupported(
                f"it needs {self.oldest_arch} or later, and the target's arch is {target.arch}; "
                "give one, as in target={'kind': 'cuda', 'arch': 'sm_80'}"
            )
        if dtype is None and self.tensor_cores:
            raise Unsupported("it only multiplies matrices, and this kernel has no product")
        if dtype is not None and dtype not in self.dtypes:
            raise Unsupported(f"it multiplies {', '.join(self.dtypes)}, not {dtype}")
        if dtype == "float32" and self.tensor_cores and precision != "tf32":
            raise Unsupported("it multiplies float32 only with precision='tf32', which keeps 11 of its bits")

    # The back end is written in terms of this class, so it can be imported only once the class exists.
    def prepare(self, kernel: Kernel) -> Kernel:
        from .cuda.running import defer_sums

        return replace(kernel, body=defer_sums(kernel))

    def pipeline(self, arranged: Arranged, arrays: Arrays, target: Any) -> Variant:
        from .cuda import async_copy

        return async_copy.lower(arranged, arrays, target)

    def default_warps(self, kernel: Kernel, rows: int, columns: int) -> tuple[int, int]:
        """Warps for tiles that all divide into `rows` by `columns` atoms."""
        whole_rows = any(tile.role in ("BounceTile", "RowWise") for tile in kernel.tiles.values())
        largest = max(prod(tile.shape) for tile in kernel.tiles.values() if tile.role in primitives.MATRICES)
        most_for_four = 64 * 128 if whole_rows else 128 * 128
        wanted = 4 if self.tensor_cores and largest <= most_for_four else 8
        across = 2 if not whole_rows and columns % 2 == 0 else 1
        down = next(n for n in (8, 4, 2, 1) if rows % n == 0 and n * across <= wanted)
        if largest > MOST_SUMS * 32 * down and 2 * down <= wanted and columns % 2 == 0:
            across = 2
        return down, across

    def warps_for(self, kernel: Kernel, warps: tuple[int, int], rows: int) -> tuple[int, int]:
        """The warps down and across a tile. Those that only taller tiles have rows for go across."""
        atom, (down, across) = self.atom(kernel), warps
        height, per_atom = atom.shape[0], prod(atom.shape) // atom.registers // 32
        heights = [tile.shape[0] for tile in kernel.tiles.values() if tile.role in primitives.MATRICES]
        if rows % height or max(heights, default=rows) * per_atom % (height * down):
            return warps
        fitting = gcd(rows // height * per_atom, down)
        return fitting, across * down // fitting

    def layout(self, kernel: Kernel, warps: tuple[int, int], shape: tuple[int, ...]) -> Layout:
        """The layout of a matrix in registers."""
        atom, (down, across) = self.atom(kernel), self.warps_for(kernel, warps, shape[0])
        rows, columns = self.repeats(kernel, shape, (atom.shape[0] * down, atom.shape[1] * across))
        return atom.repeat(1, columns).repeat(0, rows).spread(1, across, 32).spread(0, down, 32 * across)

    def layout_if_any(self, kernel: Kernel, warps: tuple[int, int], shape: tuple[int, ...]) -> Layout | None:
        try:
            return self.layout(kernel, warps, shape)
        except Unsupported:
            return None

    def holds(self, kernel: Kernel, part: Part, shape: tuple[int, ...]) -> bool:
        warps = self.warps(kernel)
        whole, own = self.layout(kernel, warps, shape_of(part.tile)), self.layout_if_any(kernel, warps, shape)
        return own is not None and not part.transposed and whole.contains(own, part.origin)

    def repeats(self, kernel: Kernel, shape: tuple[int, ...], unit: tuple[int, ...]) -> tuple[int, int]:
        """How often `unit` fits a tile's rows and columns."""
        if any(extent % size for extent, size in zip(shape, unit, strict=False)):
            given = f"with warps={tuple(kernel.options.warps)}, " if kernel.options.warps else ""
            raise Unsupported(
                f"{given}a tile's shape must be a multiple of {unit}, not {shape}; "
                "round it up, since a window may reach past its array"
            )
        return shape[0] // unit[0], shape[1] // unit[1] if len(shape) == 2 else 1

    def warps(self, kernel: Kernel) -> tuple[int, int]:
        if kernel.options.warps:
            return tuple(kernel.options.warps)
        unit = self.atom(kernel).shape
        shapes = [tile.shape for tile in kernel.tiles.values() if tile.role in primitives.MATRICES]
        if not shapes:
            return (1, 1)
        counts = [self.repeats(kernel, shape, unit) for shape in shapes]
        return self.default_warps(
            kernel, gcd(*(each[0] for each in counts)), gcd(*(each[1] for each in counts))
        )

    def must_turn(self, tile: TileInfo) -> bool:
        """Whether an operand whose rows run across the depth has to be stored the other way round."""
        is_narrow = tile.shape[1] * ir.itemsize(tile.dtype) % 32 != 0
        return is_narrow or (self.transposes is not None and tile.dtype not in self.transposes)

    def can_multiply(self, part: Part, shape: tuple[int, ...], is_depth_last: bool) -> bool:
        """Whether a product can read part of a tile in shared memory where it lies."""
        tile = TileInfo(part.tile, "Staged")
        if not _suits_panels(tile) or (not is_depth_last and self.must_turn(tile)):
            return False
        if part.is_whole(shape):
            return True
        (row, column), size = part.origin, ir.itemsize(tile.dtype)
        return self.slices and row % 16 == 0 and column * size % 32 == 0

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        arrangement = Arrangement(self.warps(kernel), capability=capability(str(target.arch)))
        if arrangement.threads > 1024:
            raise Unsupported(f"a block has at most 32 warps, not {arrangement.warps}")
        rewrites.put_depth_last(kernel, self.must_turn)
        rewrites.copy_views(kernel, partial(self.holds, kernel), is_shared=True)
        rewrites.share_operands(kernel, self.can_multiply)
        computed = {
            tile for tile, value in rewrites.read_only_values(kernel).items() if kernel.tiles_in(value)
        }
        multiplied = rewrites.multiplied(kernel)
        for name, tile in kernel.tiles.items():
            is_computed = tile.buffer in computed
            if tile.role not in primitives.READ_ONLY or (
                is_computed and self._stays(kernel, arrangement, tile)
            ):
                arrangement.storage[name] = self._in_registers(kernel, arrangement.warps, tile)
                continue
            size = ir.itemsize(tile.dtype)
            may_be_dense = tile.role == "Staged" and tile.buffer not in multiplied
            if may_be_dense and (Dense.suits(tile.shape, size) or (is_computed and not _suits_panels(tile))):
                arrangement.storage[name] = Dense(tile.shape, size, swizzled=False)
            elif _suits_panels(tile):
                arrangement.storage[name] = Shared(tile.shape, size, self.swizzled)
            else:
                raise Unsupported(f"a {tile.role} needs a multiple of 8 rows of 32 bytes, not {tile.shape}")
        return arrangement

    def _stays(self, kernel: Kernel, arrangement: Arrangement, tile: TileInfo) -> bool:
        """Whether a computed operand can stay in registers. Only 16 bits have an accumulator's layout."""
        if not (self.register_operands and tile.role == "Query" and tile.dtype in HALVES):
            return False
        uses = [args for args in kernel.calls(primitives.PRODUCT) if args.a.same_as(tile.buffer)]
        _, across = self.warps_for(kernel, arrangement.warps, tile.shape[0])
        return across == 1 and not any(args.transpose_a for args in uses)

    def _in_registers(self, kernel: Kernel, warps: tuple[int, int], tile: TileInfo) -> Registers:
        if tile.role == "ColumnWise":
            layout = column_layout(kernel, tile.buffer.name, warps[0], partial(self.layout, kernel, warps))
        else:
            layout = self.layout(kernel, warps, tile.shape)
        if layout.registers * ir.itemsize(tile.dtype) > 1024:
            if kernel.options.warps:
                advice = f"with warps={warps}; use a smaller tile or more warps"
            else:
                advice = f"of {32 * prod(warps)} threads; use a smaller tile"
            raise Unsupported(f"a {tile.shape} {tile.role} does not fit the registers {advice}")
        return Registers(layout.rows() if tile.role == "RowWise" else layout)


def _suits_panels(tile: TileInfo) -> bool:
    return tile.shape[0] % 8 == 0 and tile.shape[1] * ir.itemsize(tile.dtype) % 32 == 0
