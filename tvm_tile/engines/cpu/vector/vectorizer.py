"""Turn the expression for one element into code for a vector of neighbouring elements."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cpu import failed_checks
from tvm_tile.engines.cpu.memory import Memory
from tvm_tile.engines.cpu.tile_layout import slope
from tvm_tile.engines.op_lowering import lowering_of
from tvm_tile.ir import Code, Expr
from tvm_tile.tile import graph
from tvm_tile.tile.checks import CHECKED
from tvm_tile.tile.integers import DIVISIONS, INTEGER, WRAP
from tvm_tile.tile.numbers import is_real_function, nearest
from tvm_tile.tile.primitives import INSIDE, STRIDED
from tvm_tile.tile.sharing import BOUND, LET, unfold

from . import accesses
from .integer_math import integer, truncate
from .narrow_floats import FORMATS, decode, encode, held_dtype, rounded, saturated
from .operators import (
    CodeWriter,
    as_type,
    constant_like,
    convert,
    is_nan,
    lane,
    llvm,
    matched,
    reduce_lanes,
    select,
    whole,
)
from .transcendentals import APPROXIMATIONS, FUNCTIONS
from .vectors import broadcast, element_type, lanes_of, ramp, variable

_WHOLE_VECTORS = ("fabs", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round", "nearbyint", "fma", "popcount")
"""The builtins that TVM gives to LLVM as vectors, and that become instructions."""


def can_fault(node: Any) -> bool:
    """Whether a value may be safe to compute only under the condition that it is found in."""
    divisions = [each for kind in DIVISIONS for each in ir.collect(node, kind)]
    risky = [each for each in divisions if "int" in ir.dtype_of(each) and not isinstance(each.b, tirx.IntImm)]
    return bool(ir.array_reads(node) or risky)


def _conjuncts(test: Expr) -> list[Expr]:
    return [*_conjuncts(test.a), *_conjuncts(test.b)] if isinstance(test, tirx.And) else [test]


class Vectorizer(CodeWriter):
    """Code in which `var` stands for itself and the `count - 1` integers after it.

    A value that is the same in every lane stays a scalar. Short floats are float32, rounded to their type.
    """

    def __init__(self, memory: Memory, var: Expr | None = None, count: int = 1) -> None:
        super().__init__(memory.arrangement.isa)
        self.memory, self.count = memory, count
        self.var = var if count > 1 else None
        self.sources: list[Expr] = [] if self.var is None else [self.var]
        """The variables that differ from lane to lane."""
        self.mask: Expr | None = None
        """The lanes that may touch memory, if not all. At least one of them may."""
        self.held: dict[str, Expr] = {}
        """The tiles whose elements at this position are at hand."""
        self.known: dict[Expr, Expr] = {}
        self.ahead: tuple[Expr, int] | None = None
        """A variable and a count. What the loads will read when it has grown by that much is prefetched."""

    def branch(self, mask: Expr | None = None) -> "Vectorizer":
        """Code that runs under a condition, and for the lanes in `mask` only."""
        inner = copy(self)
        inner.code, inner.known = [], dict(self.known)
        inner.mask = self.mask if mask is None else mask
        return inner

    def varies(self, node: Any) -> bool:
        return bool(self.sources) and ir.mentions(node, *self.sources)

    def first(self, index: Expr) -> Expr:
        """An index in the first lane."""
        if not self.varies(index):
            return self.value(index)
        scalar = Vectorizer(self.memory)
        scalar.code = self.code
        return scalar.value(index)

    def vector(self, node: Expr) -> Expr:
        return broadcast(self.value(node), self.count)

    def stored(self, node: Expr) -> Expr:
        """What an array of the node's dtype holds for it."""
        dtype = ir.dtype_of(node)
        if isinstance(node, tirx.Cast) and dtype in FORMATS:  # Encoding rounds.
            value = saturated(self, dtype, convert("float32", self.vector(node.value)))
            return self.let(encode(self, dtype, value))
        return self.let(encode(self, dtype, self.vector(node)))

    def value(self, node: Expr) -> Expr:
        if isinstance(node, tirx.IntImm):  # As keys, equal numbers of different types are the same.
            return node
        if node not in self.known:
            result = self._compute(node)
            self.known[node] = result if ir.dtype_of(result) in ("int32", "int64") else self.let(result)
        return self.known[node]

    def _compute(self, node: Expr) -> Expr:
        dtype = ir.dtype_of(node)
        if isinstance(node, ir.Var):
            return ramp(node, self.count) if node.same_as(self.var) else convert(held_dtype(dtype), node)
        if isinstance(node, ir.Load):
            return self._load(node)
        if isinstance(node, ir.Call):
            return self._call(node)
        if isinstance(node, tirx.Let):
            return self.value(ir.substitute(node.body, {node.var: node.value}))
        if isinstance(node, tirx.Select):
            return self._select(*map(self.value, (node.condition, node.true_value, node.false_value)))
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            return type(node)(self.value(node.a))
        if isinstance(node, tirx.FloatImm):
            return tirx.const(float(nearest(dtype, node.value)), held_dtype(dtype))
        if isinstance(node, tirx.Cast):
            return self._cast(dtype, node.value)
        # TVM fuses a product into a sum only if it finds one inside the other.
        a, b = matched(*(self._term(node, each) for each in (node.a, node.b)))
        if isinstance(node, DIVISIONS) and self.mask is not None and "int" in dtype and lanes_of(b) > 1:
            b = b if isinstance(node.b, tirx.IntImm) else select(self.mask, b, constant_like(b, 1))
        if "float" in ir.dtype_of(a) and isinstance(node, tirx.NE):  # TVM's is false for NaN.
            return tirx.Not(tirx.EQ(a, b))
        if "float" in dtype and isinstance(node, tirx.Min | tirx.Max):  # TVM's give b if either is NaN.
            return select(is_nan(a), a, whole(type(node)(a, b)))
        return rounded(self, dtype, type(node)(a, b))

    def _select(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        """Between several of the machine's vectors, one branch costs less than a mask for each."""
        if lanes_of(condition) == 1 and self.count > self.memory.arrangement.lanes:
            return tirx.Select(condition, *matched(then, otherwise))
        return select(condition, then, otherwise)

    def _cast(self, dtype: str, node: Expr) -> Expr:
        if ir.dtype_of(node) == dtype:
            return self.value(node)
        if "float" in ir.dtype_of(node) and "int" in dtype:
            return self._opaque(truncate(self.let, dtype, self.value(node)))
        return rounded(self, dtype, convert(held_dtype(dtype), self.value(node)))

    def _opaque(self, value: Expr) -> Expr:
        """An integer whose range TVM cannot work out. It would take a cast to keep its argument's sign."""
        cell = self.cell(element_type(value), lanes_of(value))
        self.code.append(ir.assign(cell, value))
        return cell

    def _term(self, parent: Expr, node: Expr) -> Expr:
        is_fused = isinstance(parent, tirx.Add) and isinstance(node, tirx.Mul) and node not in self.known
        return self._compute(node) if is_fused else self.value(node)

    def _load(self, element: Expr) -> Expr:
        buffer, dtype = element.source, ir.dtype_of(element)
        if name := self.memory.tile_name(buffer):
            if name in self.held:
                return self.held[name]
            lanes = self.count if self.varies(element) else 1
            return convert(held_dtype(dtype), self.memory.cells(name, element.indices, lanes))
        if buffer.scope() == "global":
            return decode(self, dtype, self.let(accesses.load(self, element)))
        buffer = self.memory.scalars.get(buffer, buffer)
        return convert(held_dtype(dtype), self._each_lane(lambda *at: buffer[at], element.indices))

    def _each_lane(self, compute: Callable[..., Expr], args: Any) -> Expr:
        values = [each if isinstance(each, tvm.ir.StringImm) else self.value(each) for each in args]
        vectors = {each for each in values if not isinstance(each, tvm.ir.StringImm) and lanes_of(each) > 1}
        if not vectors:
            return compute(*values)
        results = [compute(*(lane(x, n) if x in vectors else x for x in values)) for n in range(self.count)]
        return tirx.Shuffle(results, [*range(self.count)])

    def _call(self, call: Expr) -> Expr:
        args, dtype, held = call.args, ir.dtype_of(call), held_dtype(ir.dtype_of(call))
        if ir.is_call(call, STRIDED):
            return self._window(*args)
        if ir.is_call(call, INTEGER):
            a, b, operation = args
            return self._opaque(
                integer(self._opaque, operation.value, *matched(self.value(a), self.value(b)))
            )
        if ir.is_call(call, WRAP):
            return self._opaque(convert(dtype, self.value(args[0])))
        if ir.is_call(call, LET):
            return self._let(call)
        if ir.is_call(call, CHECKED):
            self.where(tirx.Not(args[1]), lambda _: failed_checks.failure(call), fast=False)
            return self.value(args[0])
        if dtype == "float32" and call.op.name in APPROXIMATIONS:
            return APPROXIMATIONS[call.op.name](self, self.value(args[0]))
        space, _, name = call.op.name.partition(".")
        if space not in ("tirx", "prim") or "." in name:
            if (lowered := lowering_of(call, "llvm")) is not None:
                return self.value(lowered)
        elif name == "if_then_else":
            return self._either(*args)
        elif name == "likely":
            return self.value(args[0])
        elif name == "fmod":  # TVM has no rule for it on LLVM, whose float remainder is the same.
            return self.value(tirx.Mod(*args))
        elif name == "isnan":
            return is_nan(self.value(args[0]))
        elif name == "reinterpret":
            bits = encode(self, ir.dtype_of(args[0]), self.value(args[0]))
            return decode(
                self, dtype, as_type(f"uint{FORMATS[dtype].bits}" if dtype in FORMATS else dtype, bits)
            )
        elif name in FUNCTIONS.get(held, ()):
            return rounded(self, dtype, FUNCTIONS[held][name](self, self.value(args[0])))
        elif name in _WHOLE_VECTORS:
            values = matched(*map(self.value, args))
            return rounded(self, dtype, ir.Call(call.op, values, ret_ty=values[0].ty))
        elif is_real_function(call):  # TVM's own formulas, as for sinh and asin, lose most of their digits.
            in_c = partial(tirx.call_pure_extern, held, f"{name}f" if held == "float32" else name)
            return rounded(self, dtype, self._each_lane(in_c, args))
        return rounded(self, dtype, self._each_lane(lambda *x: ir.Call(call.op, x, ret_ty=held), args))

    def _let(self, let: Expr) -> Expr:
        """A `tt.let`'s value, with each of its parts computed once."""

        def keep(node: Expr) -> Expr:
            value, dtype = self.value(node), ir.dtype_of(node)
            is_vector = lanes_of(value) > 1
            if not is_vector:  # TVM would put a binding's value back.
                cell = self.cell("int8" if dtype == "bool" else held_dtype(dtype), 1)
                self.code.append(ir.assign(cell, value))
                if "int" in dtype:  # It may be part of an index, which other code computes.
                    return cell
                value = ir.cast(held_dtype(dtype), cell)
            # A vector mentions what differs from lane to lane, so that it is not taken for a scalar.
            stand_in = ir.Call(BOUND, self.sources if is_vector else [], ret_ty=node.ty)
            self.known[stand_in] = self.let(value)
            return stand_in

        return self.value(unfold(let, keep))

    def cell(self, dtype: str, lanes: int) -> Expr:
        """A variable that branches can set."""
        return variable(self.code, dtype, lanes)

    def _result(self, like_this: Expr, *parts: Expr) -> tuple[Expr, Callable[["Vectorizer", Expr], Code]]:
        """A cell for a value that branches compute, and what sets it in the lanes of one branch."""
        dtype = "int8" if ir.dtype_of(like_this) == "bool" else held_dtype(ir.dtype_of(like_this))
        cell = self.cell(dtype, self.count if self.varies([like_this, *parts]) else 1)

        def put(inner: Vectorizer, node: Expr) -> Code:
            value = broadcast(convert(dtype, inner.value(node)), lanes_of(cell))
            return ir.assign(cell, value if inner.mask is self.mask else select(inner.mask, value, cell))

        return convert(held_dtype(ir.dtype_of(like_this)), cell), put

    def _window(self, element: Expr, inside: Expr, fill: Expr) -> Expr:
        result, put = self._result(element, inside, fill)
        self.code.append(put(self, fill))
        self.where(inside, lambda inner: put(inner, element))
        return result

    def _either(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        if not can_fault([then, otherwise]):
            return select(*map(self.value, (condition, then, otherwise)))
        if graph.op_name(then) == "prim.if_then_else" and ir.same(then.args[2], otherwise):
            inner, element, _ = then.args
            if not can_fault(inner):  # One mask then serves both tests.
                return self._either(tirx.And(condition, inner), element, otherwise)
        if accesses.is_one_run(self, then) and not can_fault([list(then.indices), otherwise]):
            return self._padded(condition, then, otherwise)
        result, put = self._result(then, condition, otherwise)
        if isinstance(otherwise, tirx.IntImm | tirx.FloatImm):
            self.code.append(put(self, otherwise))
            self.where(condition, lambda inner: put(inner, then), fast=False)
            return result
        self.code.append(put(self, ir.cast(ir.dtype_of(then), 0)))
        self.where(condition, lambda inner: put(inner, then), fast=False)
        self.where(tirx.Not(condition), lambda inner: put(inner, otherwise), fast=False)
        return result

    def _padded(self, condition: Expr, element: Expr, otherwise: Expr) -> Expr:
        """A masked load needs no branch, even if no lane reads."""
        holds = self.vector(condition)
        mask = holds if self.mask is None else tirx.And(self.mask, holds)
        same = [self.value(test) for test in _conjuncts(condition) if not self.varies(test)]
        stored = self.let(accesses.load_run(self, element, mask, ir.all_of(same) if same else None))
        return select(mask, decode(self, ir.dtype_of(element), stored), self.value(otherwise))

    def where(self, condition: Expr, body: Callable[["Vectorizer"], Code], fast: bool = True) -> None:
        """Run `body` for the lanes in which a condition holds. If `fast`, it has no mask when all do."""

        def under(mask: Expr | None) -> Code:
            inner = self.branch(mask)
            return inner.code, body(inner)

        parts = [condition]
        if ir.is_call(condition, INSIDE):
            row, rows, column, columns = condition.args
            parts = [tirx.LT(row, rows), tirx.LT(column, columns)]
        same = ir.all_of(self.value(part) for part in parts if not self.varies(part))
        varying = [part for part in parts if self.varies(part)]
        if not varying:
            self.code.append(ir.when(same, under(None)))
            return
        mask = self.vector(ir.all_of(varying) if len(varying) > 1 else varying[0])
        every, some = reduce_lanes("and", mask), reduce_lanes("or", mask)
        edge, *others = varying
        is_edge = not others and isinstance(edge, tirx.LT) and not self.varies(edge.b)
        if is_edge and slope(edge.a, self.var) == 1:  # Scalars are compared faster.
            start, stop = self.first(edge.a), self.value(edge.b)
            every, some = start + self.count <= stop, start < stop
        if self.mask is not None:
            mask = self.let(tirx.And(self.mask, mask))
            some = reduce_lanes("or", mask)
        partly = ir.when(tirx.all(same, some), under(mask))
        is_whole = llvm("expect", tirx.all(same, every), tirx.const(True))
        self.code.append(ir.when(is_whole, under(None), partly) if fast else partly)
