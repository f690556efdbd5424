"""Give a user's integer arithmetic one meaning: it wraps, and division and shifts take any operands.

TVM, LLVM and C all take it that a sum never overflows and that a divisor is never zero. So each such
operation becomes an op, which none of them looks into. The sums and products that make up a coordinate stay
as they are, since alignment and bounds are proved from them.
"""

from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt
from tvm_tile.ops import call

from .keys import DESCRIBE
from .primitives import EDGE, INSIDE, pure

ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul
DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
SHIFTS = tirx.LShift, tirx.RShift
COMPARISONS = tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE
_COORDINATES = "int32", "int64"
_POPCOUNT, _CLZ = map(tvm.ir.Op.get, ("tirx.popcount", "prim.clz"))

INTEGER = (
    pure("tt.integer", "One of TIR's integer operations, such as 'Add', with NumPy's result at any operands.")
    .arg("a")
    .arg("b")
    .option("operation", str)
    .op()
)
WRAP = (
    pure("tt.wrap", "The lowest bits of an integer, as another type.")
    .arg("value")
    .option("dtype", str)
    .returns(lambda args: args.dtype)
    .op()
)


def define_integers(code: Any) -> Any:
    """A statement or a value, with every integer operation defined at all its operands."""
    coordinates: set[Expr] = set()
    while True:
        rewriter, count = _Rewriter(coordinates), len(coordinates)
        result = rewriter.statement(code) if isinstance(code, tirx.Stmt) else rewriter.value(code)
        if len(coordinates) == count:
            return result


def _is_integer(value: Expr) -> bool:
    return ir.dtype_of(value).startswith(("int", "uint"))


def _counted(loop: Stmt) -> Stmt:
    """A loop whose step may be 0 or negative, as one that counts its iterations."""
    body = ir.substitute(loop.body, {loop.loop_var: loop.min + loop.loop_var * loop.step})
    count, zero = -(-loop.extent // loop.step), ir.cast(ir.dtype_of(loop.loop_var), 0)
    return tirx.For(loop.loop_var, zero, count, loop.kind, body, loop.thread_binding, loop.annotations)


def _count_bits(count: Expr, value: Expr) -> Expr:
    """TVM counts the bits of only uint32 and uint64 on every target."""
    bits = 8 * ir.itemsize(ir.dtype_of(value))
    word = f"uint{max(bits, 32)}"
    if ir.dtype_of(value) != word:
        value = ir.cast(word, call(WRAP, value, f"uint{bits}"))
    if ir.is_call(count, _POPCOUNT):
        return ir.cast(ir.dtype_of(count), tirx.popcount(value))
    return tirx.clz(value) - max(32 - bits, 0)


class _Rewriter:
    def __init__(self, coordinates: set[Expr]) -> None:
        self.coordinates = coordinates
        """The variables and scalars that coordinates are made of. It grows as they are found."""
        self._known: dict[tuple[Expr, bool], Expr] = {}

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.SeqStmt):
            return ir.seq([self.statement(each) for each in stmt.seq])
        if isinstance(stmt, tirx.For):
            stmt = stmt if stmt.step is None or ir.proves(stmt.step > 0) else _counted(stmt)
            span = (self.value(each, True) for each in (stmt.min, stmt.extent))
            rest = self.statement(stmt.body), stmt.thread_binding, stmt.annotations, stmt.step
            return tirx.For(stmt.loop_var, *span, stmt.kind, *rest)
        if isinstance(stmt, tirx.IfThenElse):
            otherwise = None if stmt.else_case is None else self.statement(stmt.else_case)
            return tirx.IfThenElse(self.value(stmt.condition), self.statement(stmt.then_case), otherwise)
        if isinstance(stmt, tirx.While):
            return tirx.While(self.value(stmt.condition), self.statement(stmt.body))
        if isinstance(stmt, tirx.Bind):
            return tirx.Bind(stmt.var, self.value(stmt.value, stmt.var in self.coordinates))
        if isinstance(stmt, tirx.BufferStore):
            value = self.value(stmt.value, stmt.buffer in self.coordinates)
            return tirx.BufferStore(stmt.buffer, value, [self.value(each, True) for each in stmt.indices])
        if isinstance(stmt, tirx.Evaluate):
            op = stmt.value.op if isinstance(stmt.value, ir.Call) else None
            is_whole_op = isinstance(op, tvm.ir.Op) and DESCRIBE.get(op)
            return stmt if is_whole_op else tirx.Evaluate(self.value(stmt.value))
        if isinstance(stmt, s_tir.SBlockRealize) and not stmt.block.iter_vars:
            old = stmt.block
            parts = old.init, old.alloc_buffers, old.match_buffers, old.annotations
            block = s_tir.SBlock([], old.reads, old.writes, old.name_hint, self.statement(old.body), *parts)
            return s_tir.SBlockRealize([], stmt.predicate, block)
        return stmt  # A block of the user's own is TVM's to lower.

    def value(self, node: Any, is_coordinate: bool = False) -> Any:
        if not isinstance(node, tvm.ir.Expr) or isinstance(node, tirx.IntImm | tirx.FloatImm):
            return node
        is_coordinate = is_coordinate and ir.dtype_of(node) in _COORDINATES
        if (node, is_coordinate) not in self._known:
            self._known[node, is_coordinate] = self._rewrite(node, is_coordinate)
        return self._known[node, is_coordinate]

    def _rewrite(self, node: Expr, is_coordinate: bool) -> Expr:
        if is_coordinate and isinstance(node, ir.Var | ir.Load):
            self.coordinates.add(node.source if isinstance(node, ir.Load) else node)
        if isinstance(node, ir.Load):
            return node.source[tuple(self.value(each, True) for each in node.indices)]
        if any(ir.is_call(node, op) for op in (_POPCOUNT, _CLZ)):
            return _count_bits(node, self.value(node.args[0]))
        if isinstance(node, ir.Call):
            takes_coordinates = is_coordinate or ir.is_call(node, INSIDE) or ir.is_call(node, EDGE)
            takes_coordinates &= not (ir.is_call(node, INTEGER) or ir.is_call(node, WRAP))
            args = [self.value(each, takes_coordinates) for each in node.args]
            return ir.Call(node.op, args, attrs=node.attrs, ret_ty=node.ty)
        if isinstance(node, tirx.Let):
            body = self.value(node.body, is_coordinate)
            return tirx.Let(node.var, self.value(node.value, node.var in self.coordinates), body)
        if isinstance(node, tirx.Select):
            sides = (self.value(each, is_coordinate) for each in (node.true_value, node.false_value))
            return tirx.Select(self.value(node.condition), *sides)
        if isinstance(node, tirx.Cast):
            return self._cast(node, is_coordinate)
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            a, dtype = self.value(node.a), ir.dtype_of(node)
            if dtype == "bool":
                return tirx.Not(a)
            # C would widen a short integer first, and set the bits above it too.
            return tirx.BitwiseXor(a, tirx.max_value(dtype)) if dtype[0] == "u" else tirx.BitwiseNot(a)
        return self._binary(node, is_coordinate) if hasattr(node, "b") else node

    def _cast(self, node: Expr, is_coordinate: bool) -> Expr:
        dtype, value = ir.dtype_of(node), self.value(node.value, is_coordinate)
        is_exact = not (_is_integer(node) and _is_integer(value)) or np.can_cast(ir.dtype_of(value), dtype)
        return tirx.Cast(dtype, value) if is_exact or is_coordinate else call(WRAP, value, dtype)

    def _binary(self, node: Expr, is_coordinate: bool) -> Expr:
        kind = type(node)
        by_constant = isinstance(node.b, tirx.IntImm) and node.b.value > 0
        is_linear = kind in (*ARITHMETIC, tirx.Min, tirx.Max) or (
            kind in (tirx.Div, tirx.FloorDiv, *SHIFTS) and by_constant
        )
        a, b = (self.value(each, is_coordinate and is_linear) for each in (node.a, node.b))
        if ir.dtype_of(a) == "bool" and kind in COMPARISONS:  # TVM would compare them as floats.
            return kind(ir.i32(a), ir.i32(b))
        if ir.dtype_of(a) == "bool" and kind in (tirx.Min, tirx.Max):
            return (tirx.And if kind is tirx.Min else tirx.Or)(a, b)
        is_plain = is_coordinate and (is_linear or by_constant)
        if _is_integer(node) and kind in (*ARITHMETIC, *DIVISIONS, *SHIFTS) and not is_plain:
            return call(INTEGER, a, b, kind.__name__)
        return kind(a, b)
