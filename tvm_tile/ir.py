"""Small helpers for making and reading TVM's IR, and the home of its less stable imports."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.sym import Analyzer
from tvm.tirx.script.builder import ir as builder

__all__ = ["Analyzer", "IRBuilder", "builder"]

# TVM has no static types. These names say which of its objects is meant.
Expr: TypeAlias = Any
Stmt: TypeAlias = Any
Buffer: TypeAlias = Any
Code: TypeAlias = Any
"""A statement, a call, None for nothing, or any nesting of lists of these."""

Call = tvm.ir.Call
Load = tvm.ir.TensorLoad
Var = tvm.ir.Var


def dtype_of(value: Any) -> str:
    """The element type of an expression or a buffer."""
    return str(value.dtype if tirx.is_buffer_var(value) else value.ty)


def itemsize(dtype: str) -> int:
    return max(1, int(tvm.DataType(dtype).bits) // 8)


def cast(dtype: str, value: Expr) -> Expr:
    if isinstance(value, tvm.runtime.ObjectConvertible):  # What `a == b` gives.
        value = value.asobject()
    if isinstance(value, tirx.IntImm | tirx.FloatImm) and "float" in dtype:
        value = value.value
    if not isinstance(value, tvm.ir.Expr):
        return tirx.const(value, dtype)
    if dtype_of(value) == dtype:
        return value
    is_index = isinstance(value, tirx.IntImm) and dtype in ("int32", "int64")
    return tirx.const(value.value, dtype) if is_index else tirx.Cast(dtype, value)


def i32(value: Expr) -> Expr:
    return cast("int32", value)


def i64(value: Expr) -> Expr:
    return cast("int64", value)


def u32(value: Expr) -> Expr:
    return cast("uint32", value)


def constant(value: Expr) -> int | None:
    """The value of an integer that is known at build time."""
    if isinstance(value, tvm.ir.Expr):
        value = simplify(value)
        return int(value.value) if isinstance(value, tirx.IntImm) else None
    return int(value)


def is_zero(value: Expr) -> bool:
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == 0


def simplify(value: Expr) -> Expr:
    return value if isinstance(value, tirx.IntImm | Var) else Analyzer().simplify(value)


def proves(condition: Expr) -> bool:
    """Whether a condition holds for all values of its variables."""
    return constant(cast("bool", condition)) == 1


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(tirx.all, (cast("bool", each) for each in conditions), tirx.const(True))


def same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def is_cuda_type(name: str) -> bool:
    """Whether a variable of this name would hide a type. TVM avoids only C's own keywords."""
    return bool(
        re.fullmatch(r"half[24]?|u(char|short|int)|(u?(char|short|int|longlong)|float|double)[1-4]", name)
    )


def identifier(name: str) -> str:
    """`name` with only the characters that every code generator takes."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return name if name[:1].isalpha() and not is_cuda_type(name) else "v" + name


def buffer(name: str, shape: Iterable[Expr], dtype: str, scope: str = "local", **options: Any) -> Buffer:
    return tirx.decl_buffer(tuple(shape), dtype, name, scope=scope, layout=None, **options)


def whole(of: Buffer) -> Any:
    """The region that covers a buffer."""
    return tirx.BufferRegion(of, [tvm.ir.Range(extent) for extent in of.shape])


def statements(code: Code) -> list[Stmt]:
    """`code` as a flat list."""
    if code is None:
        return []
    if isinstance(code, tirx.SeqStmt):
        code = list(code.seq)
    if isinstance(code, list | tuple):
        return [each for part in code for each in statements(part)]
    return [code if isinstance(code, tirx.Stmt) else tirx.Evaluate(code)]


def seq(*code: Code) -> Stmt:
    flat = statements(code)
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def assign(element: Expr, value: Expr) -> Stmt:
    """`element = value`, cast to the element's type."""
    return tirx.BufferStore(element.source, cast(dtype_of(element), value), element.indices)


def variable(name: str, value: Expr) -> tuple[Code, Expr]:
    """The declaration of a mutable scalar, and the scalar. Unlike a binding, TVM never inlines it."""
    value = i32(value) if isinstance(value, int) else value
    cell = buffer(name, (1,), dtype_of(value))
    return [tirx.AllocBuffer(cell), assign(cell[0], value)], cell[0]


def when(condition: Expr, then: Code, otherwise: Code = None) -> Stmt:
    if isinstance(condition, bool | tirx.IntImm):
        return seq(then if condition else otherwise)
    rest = seq(otherwise) if statements(otherwise) else None
    return tirx.IfThenElse(cast("bool", condition), seq(then), rest)


def require(condition: Expr, message: str) -> Code:
    """Raise ValueError at run time unless `condition` holds."""
    kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
    # The condition comes first, whatever the constructor's parameter names say.
    return None if proves(condition) else tirx.AssertStmt(cast("bool", condition), kind, [text])


def loop(
    extent: Expr,
    body: Callable[[Expr], Code],
    name: str = "i",
    kind: int = tirx.ForKind.SERIAL,
    annotations: Mapping[str, Any] | None = None,
) -> Stmt:
    index = Var(name, "int32")
    return tirx.For(index, i32(0), i32(extent), kind, seq(body(index)), None, annotations)


def rolled(extent: Expr, body: Callable[[Expr], Code], name: str = "i") -> Stmt:
    """A loop that the CUDA compiler must leave as it is."""
    return loop(extent, body, name, annotations={"disable_unroll": True})


def unrolled(extent: int, body: Callable[[Expr], Code], name: str = "u") -> Stmt:
    return seq(body(i32(0))) if extent == 1 else loop(extent, body, name, tirx.ForKind.UNROLLED)


def is_call(node: Any, op: Any) -> bool:
    return isinstance(node, Call) and bool(node.op.same_as(op))


def is_call_of(stmt: Stmt, op: Any) -> bool:
    return isinstance(stmt, tirx.Evaluate) and is_call(stmt.value, op)


def collect(node: Any, kind: Any) -> list[Any]:
    """Every node of a type under `node`, in order."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append), order="pre")
    return found


def is_array_read(node: Any) -> bool:
    """Whether it is a load from one of the function's arrays, as opposed to a tile or a scalar."""
    return isinstance(node, Load) and node.source.scope() == "global"


def array_reads(node: Any) -> list[Expr]:
    return list(filter(is_array_read, collect(node, Load)))


def mentions(node: Any, *variables: Expr) -> bool:
    return not set(variables).isdisjoint(collect(node, Var))


def rewrite(node: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to every node of a type, children first."""
    return _rewrite(node, {kind: change})


def _rewrite(node: Any, changes: Mapping[Any, Callable[[Any], Any]]) -> Any:
    # An exception that passes through structural_map corrupts the heap, so it is carried round.
    errors: list[BaseException] = []

    def guarded(change: Callable[[Any], Any], old: Any) -> Any:
        try:
            return old if errors else change(old)
        except BaseException as error:
            errors.append(error)
            return old

    result = tvm_ffi.structural_map(node, [(kind, partial(guarded, each)) for kind, each in changes.items()])
    if errors:
        raise errors[0]
    return result


def substitute(node: Any, values: Mapping[Any, Expr]) -> Any:
    """Replace variables, buffers among them."""
    return rewrite(node, Var, lambda var: values.get(var, var)) if values else node


def replace_calls(node: Any, op: Any, change: Callable[[Expr], Expr]) -> Any:
    return rewrite(node, Call, lambda call: change(call) if call.op.same_as(op) else call)


def rewrite_accesses(node: Any, change: Callable[[Expr], Expr]) -> Any:
    """Apply `change` to each element that `node` loads or stores."""

    def store(old: Stmt) -> Stmt:
        element = change(old.buffer[tuple(old.indices)])
        return tirx.BufferStore(element.source, old.value, element.indices)

    return _rewrite(node, {Load: change, tirx.BufferStore: store})
