"""Give a CUDA kernel's tiles their registers and shared memory, and turn positions into addresses."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import instructions as ops
from tvm_tile.engines.addressing import Arrays, Window
from tvm_tile.engines.engine import Arrangement
from tvm_tile.engines.storage import Fragments, Registers, Shared
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.steps import (
    LoadStep,
    StoreStep,
)
from tvm_tile.kernel.tree import Kernel, Step
from tvm_tile.ops import arguments
from tvm_tile.tile.primitives import STRIDED
from tvm_tile.toolchain.archs import limits

SHARED_ALIGNMENT = 1024
TEAM_BARRIER = 15
"""A named barrier of the threads that compute a tile. A second team has the one before."""
SWIZZLE_MODES = {8: 1, 4: 2, 2: 3}
"""A descriptor's swizzle mode, for the 16-byte chunks in a panel's row."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Region:
    """A matrix in shared memory, or a ring of them."""

    storage: Shared
    memory: Buffer
    start: Expr
    """In elements."""

    def _first(self, slot: Expr) -> Expr:
        return self.start + slot * (self.storage.nbytes // self.storage.itemsize)

    def element(self, slot: Expr, i: Expr, j: Expr) -> Expr:
        return self.memory[self._first(slot) + self.storage.offset(i, j)]

    def corner(self, slot: Expr, i: Expr, j: Expr) -> Expr:
        """The index of an element that descriptors and TMA take as a start, before the swizzle."""
        return self._first(slot) + self.storage.linear_offset(i, j)


class Memory:
    """All that one variant of a kernel allocates."""

    def __init__(self, kernel: Kernel, arrangement: Arrangement, arrays: Arrays, arch: str) -> None:
        self.kernel, self.arrangement, self.arrays = kernel, arrangement, arrays
        self.definitions = kernel.definitions()
        self.shared_bytes = 0
        self.most_bytes = limits(arch).shared_per_block
        self.clustered = False
        self.regions: dict[str, Region] = {}
        self.slot_counts: dict[str, int] = {}
        self.slots: dict[str, Expr] = {}
        """For each operand in a ring, the slot that products read."""
        self.warp: Expr = ops.thread() // 32
        self.has_producers = False
        self.teams = 1
        """How many sets of `arrangement.threads` threads compute, each on tiles of its own."""
        self.staging_bytes: int | None = None
        """On wgmma, the size of the one area that all of a warp's stores pass through."""
        self.piece_bytes: int | None = None
        """Elsewhere, the most that a warp's store passes through shared memory at once."""
        self._base = ir.buffer("tile_memory", (0,), "uint8", "shared.dyn", data_alignment=SHARED_ALIGNMENT)
        self._views: dict[str, Buffer] = {}
        self._made: dict[Any, Any] = {}
        self._declarations: list[Code] = []

    @property
    def team(self) -> Expr:
        return self.warp // (self.arrangement.threads // 32) if self.teams > 1 else ir.i32(0)

    @property
    def warps(self) -> int:
        """How many warps compute."""
        return self.teams * self.arrangement.threads // 32

    def sync_team(self) -> Expr:
        return ops.ptx("bar.sync", ir.u32(TEAM_BARRIER - self.team), ir.u32(self.arrangement.threads))

    def sync(self) -> Expr:
        """A barrier of the threads that compute a tile."""
        return self.sync_team() if self.has_producers else ops.sync_block()

    def is_in_shared(self, name: str) -> bool:
        return isinstance(self.arrangement.storage[name], Shared)

    def runs_once(self, step: Step) -> bool:
        """Whether a block runs a step just once."""
        is_persistent = self.has_producers and self.kernel.options.blocks
        return not is_persistent and any(node is step for node in self.kernel.body)

    def uniform(self, position: Expr) -> Expr:
        """A value that is the same across a warp, in a form that ptxas can keep in uniform registers."""
        return ir.replace_calls(ir.i32(position), ops.THREAD, lambda _: self.warp * 32)

    def declarations(self) -> Code:
        """What goes at the top of the kernel, once all its code has been made."""
        base = tirx.AllocBuffer(self._base) if self.shared_bytes else None
        return base, self._declarations, [tirx.AllocBuffer(each) for each in self.kernel.scalars]

    def variable(self, name: str, value: Expr) -> Expr:
        """A scalar that every thread sets to `value` as it starts."""
        declaration, scalar = ir.variable(name, value)
        self._declarations.append(declaration)
        return scalar

    def spare_words(self, name: str, count: int, dtype: str = "uint32") -> Buffer:
        """`count` registers of each thread, which last as long as the kernel."""
        registers = ir.buffer(name, (count,), dtype, data_alignment=16)
        self._declarations.append(tirx.AllocBuffer(registers))
        return registers

    def like(self, scalar: Buffer) -> Buffer:
        """Another of the kernel's scalars, with the shape and dtype of this one."""
        copy = ir.buffer(scalar.name + "kept", scalar.shape, ir.dtype_of(scalar))
        self._declarations.append(tirx.AllocBuffer(copy))
        return copy

    def fixed(self, value: Expr) -> Expr:
        """An integer that a thread computes once, as it starts, and that the compiler cannot take apart."""
        key = tvm_ffi.StructuralKey(value)
        if key not in self._made:
            self._made[key] = self.variable("fixed", value)
            self._declarations.append(
                ops.ptx(f"mov.b{8 * ir.itemsize(ir.dtype_of(value))}", self._made[key], self._made[key])
            )
        return self._made[key]

    def in_bytes(self, code: ir.Stmt) -> ir.Stmt:
        """`code` with each shared address as bytes plus a constant, which an instruction adds for free."""
        unrolled = {
            each.loop_var for each in ir.collect(code, tirx.For) if each.kind == tirx.ForKind.UNROLLED
        }

        def terms(total: Expr) -> list[Expr]:
            return [*terms(total.a), *terms(total.b)] if isinstance(total, tirx.Add) else [total]

        def split(call: Expr) -> Expr:
            element = call.args[0]
            if not isinstance(element, ir.Load) or element.source not in set(self._views.values()):
                return call
            varying, constant = ir.i32(0), ir.i32(0)
            for term in terms(ir.simplify(element.indices[0] * ir.itemsize(ir.dtype_of(element)))):
                if ir.collect(term, ir.Call) or not unrolled.issuperset(ir.collect(term, ir.Var)):
                    varying += term
                else:
                    constant += term
            start = tirx.address_of(self.shared("uint8")[varying])
            return tirx.reinterpret(call.ty, tirx.handle_add_byte_offset(start, constant))

        return ir.replace_calls(code, tvm.ir.Op.get("tirx.address_of"), split)

    def shared(self, dtype: str) -> Buffer:
        """All of shared memory, as elements of one type."""
        if dtype not in self._views:
            self._views[dtype] = ir.buffer(f"shared_{dtype}", (2**20,), dtype, "shared.dyn")
            self._declarations.append(ops.view(self._views[dtype], self._base.data))
        return self._views[dtype]

    def reserve(self, key: Any, nbytes: int, alignment: int = 32) -> int:
        """The offset of `nbytes` of shared memory. Asking again with one key and size gives the same."""
        if (key, nbytes) not in self._made:
            self._made[key, nbytes] = start = round_up(self.shared_bytes, alignment)
            self.shared_bytes = start + nbytes
        return int(self._made[key, nbytes])

    def per_team(self, key: Any, count: int, itemsize: int) -> Expr:
        """The index of the first of `count` elements that belong to the running thread's team."""
        start = self.reserve(key, self.teams * count * itemsize) // itemsize
        return start + self.team * count if self.teams > 1 else start

    def per_warp(self, nbytes: int, alignment: int = 32, purpose: str = "workspace") -> Expr:
        """The offset of `nbytes` that belong to the running warp."""
        return self.reserve((purpose, alignment), nbytes * self.warps, alignment) + self.warp * nbytes

    def region(self, name: str, slots: int = 1) -> Region:
        """An operand's shared memory. The first call for it sets its number of slots."""
        if name not in self.regions:
            storage = self.arrangement.storage[name]
            assert isinstance(storage, Shared)
            start = self.reserve(name, storage.nbytes * slots, storage.alignment) // storage.itemsize
            self.slot_counts[name] = slots
            self.regions[name] = Region(storage, self.shared(self.kernel.tiles[name].dtype), start)
        return self.regions[name]

    def registers(self, name: str, dtype: str) -> Buffer:
        """The running thread's part of a tile."""
        if ("registers", name) not in self._made:
            storage = self.arrangement.storage[name]
            assert isinstance(storage, Registers | Fragments)
            size = storage.layout.registers * (256 if isinstance(storage, Fragments) else 1)
            own = ir.buffer(name + "_held", (size,), dtype, storage.scope, data_alignment=16)
            self._made["registers", name] = own
            self._declarations.append(tirx.AllocBuffer(own))
        return self._made["registers", name]

    def words(self, own: Buffer) -> Buffer:
        """A thread's part of a tile, as 32-bit registers."""
        if ("words", own.name) not in self._made:
            count = int(own.shape[0]) * ir.itemsize(ir.dtype_of(own)) // 4
            self._made["words", own.name] = words = ir.buffer(own.name + "_words", (count,), "uint32")
            self._declarations.append(ops.view(words, own.data))
        return self._made["words", own.name]

    def target_of(self, step: StoreStep) -> Window:
        return Window(step.element, step.inside, step.position, self.definitions)

    def source_of(self, step: LoadStep) -> Window | None:
        """The window that a step loads from, if it does no more than that and cast."""
        value = step.value.value if isinstance(step.value, tirx.Cast) else step.value
        if not ir.is_call(value, STRIDED):
            return None
        element, inside, _ = value.args
        return Window(element, inside, step.position, self.definitions)

    def lower(self, code: Code, overwrite: bool = False) -> ir.Stmt:
        """`code` with tiles replaced by where they are. With `overwrite`, a wgmma starts from zero."""

        def storage_of(buffer: Buffer) -> Any:
            return None if buffer.scope() == "global" else self.arrangement.storage.get(buffer.name)

        def by_element(call: Expr) -> Expr:
            if call.op.same_as(ops.DESCRIPTOR):
                return self._descriptor(call.args[0], arguments(call).k_major)
            if call.op.same_as(ops.ACCUMULATE):
                depth = call.args[0].indices[arguments(call).depth_axis]
                first = ir.rewrite(depth, ir.Var, lambda _: ir.i32(0))
                return ir.cast("bool", depth > ir.simplify(first) if overwrite else True)
            if call.op.same_as(ops.FRAGMENT):
                piece = [index // 16 for index in call.args[0].indices]
                return storage_of(call.args[0].source).layout.register(*piece)
            if call.op.same_as(ops.WARP_WORKSPACE):
                return tirx.address_of(self.shared("uint8")[self.per_warp(arguments(call).bytes)])
            return call

        def element(old: Expr) -> Expr:
            storage, name = storage_of(old.source), old.source.name
            if isinstance(storage, Shared):
                return self.region(name).element(self.slots.get(name, 0), *old.indices)
            if isinstance(storage, Registers):
                return self.registers(name, ir.dtype_of(old))[storage.layout.register(*old.indices)]
            return old

        def word(call: Expr) -> Expr:
            held = call.args[0]
            return self.words(held.source)[held.indices[0] // (4 // ir.itemsize(ir.dtype_of(held)))]

        def fragments(var: Expr) -> Expr:
            is_fragments = tirx.is_buffer_var(var) and isinstance(storage_of(var), Fragments)
            return self.registers(var.name, ir.dtype_of(var)) if is_fragments else var

        lowered = ir.rewrite_accesses(ir.rewrite(ir.seq(code), ir.Call, by_element), element)
        return ir.rewrite(ir.replace_calls(lowered, ops.WORD, word), ir.Var, fragments)

    def _descriptor(self, first: Expr, k_major: bool) -> Expr:
        """See "Matrix Descriptor Format" in the PTX ISA. Addresses and strides count 16 bytes."""
        name = first.source.name
        region = self.region(name)
        storage = region.storage
        row = storage.panel // storage.chunk
        between_panels = 1 if k_major else storage.shape[0] * row
        high = ir.cast("uint64", 8 * row | SWIZZLE_MODES[row] << 30)
        if "base" not in self._made:
            address = ir.builder.cuda.cvta_generic_to_shared(tirx.address_of(self.shared("uint8")[0]))
            self._made["base"] = self.variable("descriptor_base", (address & ir.u32(0x3FFFF)) >> ir.u32(4))
        position = [self.uniform(index) for index in first.indices]
        start = ir.u32(
            region.corner(self.slots.get(name, 0), *position) // storage.chunk + (between_panels << 16)
        )
        low = ir.cast("uint64", self._made["base"] + start)
        return low | high << ir.cast("uint64", 32)
