"""Small helpers for TIR's vector types."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def broadcast(value: Expr, lanes: int) -> Expr:
    """`value` in every lane, unless it is a vector already."""
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def element_type(value: Expr) -> str:
    return ir.dtype_of(value).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(ir.dtype_of(value).partition("x")[2] or 1)


def ramp(start: Expr, lanes: int) -> Expr:
    """The index of `lanes` neighbours."""
    start = ir.i32(start) if isinstance(start, int) else start
    return start if lanes == 1 else tirx.Ramp(start, ir.cast(ir.dtype_of(start), 1), lanes)


def halves(vector: Expr) -> tuple[Expr, Expr]:
    half = lanes_of(vector) // 2
    return tirx.Shuffle([vector], [*range(half)]), tirx.Shuffle([vector], [*range(half, 2 * half)])


def variable(code: list[Code], dtype: str, lanes: int) -> Expr:
    """A scalar or a vector that can be assigned to, declared at the end of `code`."""
    buffer = ir.buffer("v", (1,), vector_type(dtype, lanes))
    code.append(tirx.AllocBuffer(buffer))
    return buffer[0]


def bind(code: list[Code], value: Expr) -> Expr:
    """Compute `value` once, at the end of `code`."""
    if isinstance(value, ir.Var | tirx.IntImm | tirx.FloatImm):
        return value
    # TVM's analyzer looks at every binding, and fails on some vectors and on constants such as 1 / 0.
    if ir.dtype_of(value) not in ("int32", "int64"):
        dtype = element_type(value)
        cell = variable(code, "int8" if dtype == "bool" else dtype, lanes_of(value))
        code.append(ir.assign(cell, value))
        return tirx.NE(cell, broadcast(ir.cast("int8", 0), lanes_of(value))) if dtype == "bool" else cell
    var = ir.Var("v", value.ty)
    code.append(tirx.Bind(var, value))
    return var
