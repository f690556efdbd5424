"""One call of a user's PrimFunc on views, and the form of the function that takes their layouts."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from keyword import iskeyword
from typing import Any, Literal

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir, ops
from tvm_tile.engines import ENGINES
from tvm_tile.ir import Buffer, Expr
from tvm_tile.lowering import lower
from tvm_tile.lowering.describe import SOURCE, refuse_shared_annotations, uses_tiles
from tvm_tile.lowering.edits import with_buffers
from tvm_tile.lowering.host import refuse_unbound_loops
from tvm_tile.lowering.launcher import roots_of
from tvm_tile.ops.signature import SIGNATURE
from tvm_tile.runtime.arrays.pointers import byte_span
from tvm_tile.schedules.common.views import View
from tvm_tile.tile import STEP
from tvm_tile.tile.primitives import LAUNCH

Layout = Literal["declared", "rows", "any"]
"""The strides that the function declares; free ones with neighbours along the last axis; or free ones."""

OPTIONS = ("engine", "plan")


class Function:
    """A PrimFunc, and what is known of its parameters."""

    def __init__(self, func: Any) -> None:
        if not isinstance(func, tirx.PrimFunc):
            raise TypeError(f"expected a PrimFunc, not {type(func).__name__}")
        refuse_shared_annotations(func)
        self.func = func
        self.params: dict[str, Expr] = {}
        """By names that a Python function can have. TE's may repeat, or hold dots."""
        for param in func.params:
            name = ir.identifier(str(param.name))
            while name in self.params or name in OPTIONS or iskeyword(name):
                name += "_"
            self.params[name] = param
        self.buffers = {name: each for name, each in self.params.items() if tirx.is_buffer_var(each)}
        for name, param in self.params.items():
            if name not in self.buffers and not isinstance(param.ty, tvm.ir.PrimType):
                raise TypeError(f"the parameter {name} must be a buffer or a number, not a {param.ty}")
        if isinstance(func.ret_type, tvm.ir.PrimType) and str(func.ret_type) not in ("void", ""):
            raise TypeError("the function returns a number, which a call would drop: write it to a buffer")
        if not self.buffers:
            raise TypeError("the function needs a buffer, whose array tells a call where to run")
        self._uses: tuple[set[str], set[str]] | None = None

    def uses(self, target: Any, engine: str | None) -> tuple[set[str], set[str]]:
        """The buffers that it reads, and those that it may write."""
        if self._uses is None:
            func = with_engine(self.func, engine)
            has_primitives = uses_tiles(func) and SOURCE not in func.attrs
            expanded = lower(func, target, until="expand") if has_primitives else func
            self._uses = _uses(expanded, list(self.params))
        return self._uses

    @cached_property
    def addressed(self) -> set[Buffer]:
        """The buffers that it reaches other than by their indices, which would miss their strides."""
        matched = [match.source.source for block in _blocks(self.func) for match in block.match_buffers]
        return {*_exposed(self.func.body), *matched}

    @cached_property
    def has_vectors(self) -> bool:
        """Whether code of its own loads or stores several elements at once."""
        loops = ir.collect(self.func.body, tirx.For)
        return any(x.kind == tirx.ForKind.VECTORIZED for x in loops) or bool(ir.collect(self.func, tirx.Ramp))

    def alignments(self, on_gpu: bool) -> dict[str, int]:
        """The arrays that must be laid out as they are declared, with the bytes to which each is aligned.

        Tile kernels test their addresses, and LLVM is told of none, but other code counts on them.
        """
        found = {}
        for name, buffer in self.buffers.items():
            if buffer in self.addressed or (on_gpu and self.has_vectors):
                found[name] = int(buffer.data_alignment) if on_gpu or not self._uses_tiles else 1
        return found

    @cached_property
    def _uses_tiles(self) -> bool:
        return uses_tiles(self.func)


@dataclass(frozen=True)
class FunctionCall:
    """It stands where an `OpCall` does. The function's numbers are no part of it: they change freely."""

    callee: Function
    arrays: dict[str, View]
    engine: str | None

    def parameters(self) -> list[View | str]:
        """A view for each buffer, and the name of each number."""
        views = self.views()
        return [views.get(name, name) for name in self.callee.params]

    def views(self) -> dict[str, View]:
        return {name: self._passed(name) for name in self.arrays}

    def key(self, on_gpu: bool) -> Hashable:
        return self.callee, self.engine, tuple(map(self._layout, self.arrays))

    def validate(self) -> None:
        """Refuse what the function's signature does not allow."""
        sizes: dict[Expr, tuple[int, str]] = {}
        for name, view in self.arrays.items():
            buffer = self.callee.buffers[name]
            if view.dtype != ir.dtype_of(buffer):
                raise TypeError(f"{name} must have the dtype {ir.dtype_of(buffer)}, not {view.dtype}")
            wanted = [ir.constant(size) for size in buffer.shape]
            if len(wanted) != view.ndim or any(
                x not in (None, y) for x, y in zip(wanted, view.shape, strict=True)
            ):
                raise ValueError(
                    f"{name} must have the shape ({', '.join(map(str, buffer.shape))}), not {view.shape}"
                )
            for size, length in zip(buffer.shape, view.shape, strict=True):
                if isinstance(size, ir.Var):
                    first, other = sizes.setdefault(size, (length, name))
                    if first != length:
                        raise ValueError(f"{size.name} is {first} in {other}, but {length} in {name}")
                    if length > int(tirx.max_value(ir.dtype_of(size))):
                        raise ValueError(f"{size.name} is {length} in {name}, which no {size.ty} holds")
            if self._layout(name) != "declared":
                self._check_strides(name)

    def _check_strides(self, name: str) -> None:
        view, buffer = self.arrays[name], self.callee.buffers[name]
        low, high = byte_span(view)
        if (high - low) // view.itemsize > int(tirx.max_value(_index_dtype(buffer))):
            raise ValueError(f"{name} spans too much memory for {_index_dtype(buffer)}: give it int64 sizes")

    def function(self, on_gpu: bool) -> Any:
        func = with_engine(self.callee.func, self.engine)
        buffers = {buffer: self._buffer(name) for name, buffer in self.callee.buffers.items()}
        # TVM refuses to match a buffer whose declared alignment is less than the match's own.
        matches = (match.buffer for block in _blocks(func) for match in block.match_buffers)
        buffers |= {each: _unaligned(each) for each in matches if each.scope() == "global"}
        if on_gpu and not uses_tiles(func):  # The build checks the others.
            refuse_unbound_loops(func)
        return with_buffers(func, buffers).with_attr("global_symbol", "main")

    def _layout(self, name: str) -> Layout:
        view = self.arrays[name]
        if len(self.callee.buffers[name].strides) or view.is_dense:
            return "declared"
        return "rows" if view.has_unit_stride else "any"

    def _passed(self, name: str) -> View:
        view = self.arrays[name]
        return View.dense(name, view.dtype, view.shape) if view.is_dense else view.tidied()

    def _buffer(self, name: str) -> Buffer:
        """TVM takes a buffer to start at a multiple of 64 bytes, unless it is told otherwise."""
        old, layout = self.callee.buffers[name], self._layout(name)
        strides = list(old.strides)
        if layout != "declared":
            strides = [ir.Var(f"{name}_stride{axis}", _index_dtype(old)) for axis in range(len(old.shape))]
        if layout == "rows":
            strides[-1] = ir.cast(_index_dtype(old), 1)
        options = {
            "strides": strides,
            "elem_offset": old.elem_offset,
            "data_alignment": self.arrays[name].itemsize,
        }
        return ir.buffer(name, old.shape, ir.dtype_of(old), old.scope(), **options)


def with_engine(func: Any, engine: str | None) -> Any:
    """`func` with this engine in each kernel and whole op that leaves the choice open.

    An engine of tensor cores is not for a kernel that has no product.
    """
    if engine is None:
        return func
    skipped = _grids_without_products(func) if ENGINES[engine].tensor_cores else []

    def choose(stmt: ir.Stmt) -> ir.Stmt:
        call = stmt.value
        if not (isinstance(call, ir.Call) and isinstance(call.op, tvm.ir.Op) and SIGNATURE.get(call.op)):
            return stmt
        if any(map(stmt.same_as, skipped)):
            return stmt
        arguments = vars(ops.arguments(call))
        if arguments.get("engine", engine) is not None or arguments.get("plan") is not None:
            return stmt
        return tirx.Evaluate(ops.call(call.op, **arguments | {"engine": engine}))

    return ir.rewrite(func, tirx.Evaluate, choose)


def _grids_without_products(func: Any) -> list[ir.Stmt]:
    found = []
    for sequence in ir.collect(func.body, tirx.SeqStmt):
        for stmt, nest in pairwise(ir.statements(sequence)):
            if ir.is_call_of(stmt, LAUNCH):
                called = [call.op for call in ir.collect(nest, ir.Call) if isinstance(call.op, tvm.ir.Op)]
                if "product" not in map(STEP.get, called):
                    found.append(stmt)
    return found


def _unaligned(old: Buffer) -> Buffer:
    layout = {"strides": old.strides, "elem_offset": old.elem_offset, "offset_factor": old.offset_factor}
    return ir.buffer(old.name, old.shape, ir.dtype_of(old), old.scope(), data_alignment=1, **layout)


def _index_dtype(buffer: Buffer) -> str:
    """TVM needs a parameter's strides to be of the type of its sizes."""
    return ir.dtype_of(buffer.shape[0])


def _blocks(func: Any) -> list[Any]:
    return ir.collect(func.body, s_tir.SBlock)


def _exposed(body: ir.Stmt) -> list[Buffer]:
    """The buffers whose addresses are taken."""
    calls = [call for call in ir.collect(body, ir.Call) if isinstance(call.op, tvm.ir.Op)]
    taken = [call.args[0] for call in calls if call.op.name in ("tirx.buffer_data", "tirx.address_of")]
    return [each.source if isinstance(each, ir.Load) else each for each in taken]


def _uses(func: Any, names: list[str]) -> tuple[set[str], set[str]]:
    """`func` has no primitives left. Whatever is not plainly a read counts as a write."""
    body = ir.rewrite(func.body, tirx.DeclBuffer, lambda _: tirx.Evaluate(0))  # A view is no access.
    reads = [region for block in ir.collect(body, s_tir.SBlock) for region in block.reads]
    reads += [match.source for block in ir.collect(body, s_tir.SBlock) for match in block.match_buffers]
    regions = [each for each in ir.collect(body, tvm.ir.TensorRegion) if not any(map(each.same_as, reads))]
    written = [store.buffer for store in ir.collect(body, tirx.BufferStore)]
    written += [*_exposed(body), *(region.source for region in regions)]
    read = [*_exposed(body), *(each.source for each in (*ir.collect(body, ir.Load), *reads))]

    def named(buffers: list[Buffer]) -> set[str]:
        roots = set(roots_of(func, buffers).values())
        return {name for name, param in zip(names, func.params, strict=True) if param in roots}

    return named(read), named(written)
