"""One-line CUDA functions for arithmetic. TVM's simplifier cannot look into them, and NVRTC inlines them.

We compile tile kernels without fast math, but stock TVM compiles any source with it. So each float32 function
has a second form, for where `__CUDA_FTZ` says that plain C would flush subnormals and approximate.
"""

from collections.abc import Sequence

import numpy as np

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.toolchain.options import TILE_KERNEL

_TYPES = {
    "bool": "bool",
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float32": "float",
    "float64": "double",
}
_REGISTERS = {"float": "f", "double": "d", "int": "r"}

_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
# Without .rn, ptxas may fuse a product into a sum, as it does in plain C.
_INSTRUCTIONS = {
    "Add": "add.f32",
    "Sub": "sub.f32",
    "Mul": "mul.f32",
    "Div": "div.rn.f32",
    "sqrt": "sqrt.rn.f32",
    "fabs": "abs.f32",
    "fma": "fma.rn.f32",
}
_FORMULAS = {
    "round": "rint{f}(a)",
    "sigmoid": "(a < 0 ? exp{f}(a) : 1) / (1 + exp{f}(-fabs{f}(a)))",
}
"""The functions that C has under no name of TVM's. `f` ends a float32 function's name."""

_NEGATED = "0 - ({unsigned})a"
_ROUNDS_UP = "(a % b != 0 && (a < 0) != (b < 0))"
_INTEGERS = {
    **{name: f"({{unsigned}})a {_OPERATORS[name]} ({{unsigned}})b" for name in ("Add", "Sub", "Mul")},
    "Div": f"b == 0 ? 0 : {{minus_one}} ? {_NEGATED} : a / b",
    "Mod": "b == 0 || {minus_one} ? 0 : a % b",
    "FloorDiv": f"b == 0 ? 0 : {{minus_one}} ? {_NEGATED} : a / b - {_ROUNDS_UP}",
    "FloorMod": f"b == 0 || {{minus_one}} ? 0 : a % b + ({_ROUNDS_UP} ? b : 0)",
    "LShift": "({unsigned})b < {bits} ? ({unsigned})a << b : 0",
    "RShift": "({unsigned})b < {bits} ? a >> b : a < 0 ? -1 : 0",
}


def _type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def _function(name: str, dtype: str, args: Sequence[Expr], body: str) -> Expr:
    """A call of the function whose `body` gives a `dtype` from the parameters a, b and c."""
    name = f"tt_{name.lower()}_{ir.dtype_of(args[0])}"
    parameters = ", ".join(
        f"{_type(ir.dtype_of(x))} {letter}" for x, letter in zip(args, "abc", strict=False)
    )
    source = f"__forceinline__ __device__ {_type(dtype)} {name}({parameters}) {{\n{body}\n}}\n"
    return ir.builder.cuda.func_call(name, *args, source_code=source, return_type=dtype)


def _asm(instruction: str, inputs: Sequence[str], gives: str = "float", takes: str = "float") -> str:
    """Statements that declare `r`, and set it by one instruction."""
    operands = ", ".join(f"%{n}" for n in range(len(inputs) + 1))
    read = ", ".join(f'"{_REGISTERS[takes]}"({each})' for each in inputs)
    return f'{gives} r; asm("{instruction} {operands};" : "={_REGISTERS[gives]}"(r) : {read});'


def _either(condition: str, then: str, otherwise: str) -> str:
    return f"#if {condition}\n{then}\n#else\n{otherwise}\n#endif"


def _unflushed(instruction: str, plain: str, count: int, gives: str = "float", takes: str = "float") -> str:
    return _either("__CUDA_FTZ", f"{_asm(instruction, 'abc'[:count], gives, takes)} return r;", plain)


def mark() -> Expr:
    """A call that does nothing, and by which the compiler's options know a tile kernel."""
    source = f"__forceinline__ __device__ void {TILE_KERNEL}() {{}}\n"
    return ir.builder.cuda.func_call(TILE_KERNEL, source_code=source)


def integer(operation: str, a: Expr, b: Expr) -> Expr:
    dtype = ir.dtype_of(a)
    bits = 8 * ir.itemsize(dtype)
    minus_one = "b == -1" if dtype.startswith("int") else "false"
    result = _INTEGERS[operation].format(unsigned=f"uint{max(bits, 32)}_t", bits=bits, minus_one=minus_one)
    return _function(operation, dtype, [a, b], f"return {result};")


def operator(operation: str, a: Expr, b: Expr) -> Expr:
    """Arithmetic, a comparison, `Min` or `Max`, of float32 or float64. Sums and products take float16 too."""
    dtype = ir.dtype_of(a)
    if dtype == "float16":  # Their plain forms could be fused.
        return _function(operation, dtype, [a, b], f"return __h{operation.lower()}_rn(a, b);")
    if operation in ("Min", "Max"):
        return choose(operation, a, b)
    body = f"return a {(_OPERATORS | _COMPARISONS)[operation]} b;"
    if dtype == "float32" and operation in _COMPARISONS:
        test = "neu" if operation == "NE" else operation.lower()
        body = _unflushed(f"set.{test}.s32.f32", body, 2, gives="int")
    elif dtype == "float32":
        body = _unflushed(_INSTRUCTIONS[operation], body, 2)
    return _function(operation, "bool" if operation in _COMPARISONS else dtype, [a, b], body)


def choose(operation: str, a: Expr, b: Expr) -> Expr:
    """The `Min` or the `Max` of two floats. It is NaN if either is."""
    dtype, name = ir.dtype_of(a), operation.lower()
    x, y = (f"(float){each}" if dtype != "float64" else each for each in "ab")
    body = f"return {x} != {x} || {x} {'<' if name == 'min' else '>'} {y} ? a : b;"
    if dtype == "float32":
        older = f"{_asm(f'{name}.f32', 'ab')} return a != a || b != b ? __int_as_float(0x7FFFFFFF) : r;"
        body = _either("__CUDA_ARCH__ >= 800", f"{_asm(f'{name}.NaN.f32', 'ab')} return r;", older)
    return _function(operation, dtype, [a, b], body)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a if condition else b`, with both computed first."""
    return _function("select", ir.dtype_of(a), [a, b, condition], "return c ? a : b;")


def reduce_warp(operation: str, x: Expr) -> Expr:
    """The `min`, the `max` or the `add` of a whole warp's integers. From sm_80 on it is one instruction."""
    other = "__shfl_xor_sync(~0u, a, bit)"
    merged = f"a + {other}" if operation == "add" else f"{operation}(a, {other})"
    older = f"for (int bit = 1; bit < 32; bit *= 2) a = {merged}; return a;"
    body = _either("__CUDA_ARCH__ >= 800", f"return __reduce_{operation}_sync(~0u, a);", older)
    return _function(f"warp_{operation}", ir.dtype_of(x), [x], body)


def is_nan(x: Expr) -> Expr:
    return _function("isnan", "bool", [x], "return a != a;")


def real(name: str, args: Sequence[Expr]) -> Expr:
    """One of TVM's functions of float32 or float64."""
    letters = "abc"[: len(args)]
    formula = _FORMULAS.get(name, f"{name}{{f}}({', '.join(letters)})")
    if ir.dtype_of(args[0]) == "float64":
        return _function(name, "float64", args, f"return {formula.format(f='')};")
    plain = f"return {formula.format(f='f')};"
    if name in _INSTRUCTIONS:
        return _function(name, "float32", args, _unflushed(_INSTRUCTIONS[name], plain, len(args)))
    if name in ("copysign", "nextafter"):  # These work on bits.
        return _function(name, "float32", args, plain)
    # Fast math leaves float64 alone.
    floats = [letter for x, letter in zip(args, letters, strict=True) if ir.dtype_of(x) == "float32"]
    widen = [f"double wide_{x}; {{ {_asm('cvt.f64.f32', x, 'double')} wide_{x} = r; }}" for x in floats]
    names = " ".join(f"double {x} = wide_{x};" for x in floats)
    narrow = _asm("cvt.rn.f32.f64", [f"(double)({formula.format(f='')})"], takes="double")
    wide = f"{' '.join(widen)} {{ {names} {narrow} return r; }}"
    return _function(name, "float32", args, _either("__CUDA_FTZ", wide, plain))


def approximate(name: str, args: Sequence[Expr], instruction: str, before: float, after: float) -> Expr:
    """One float32 instruction, with its first argument and its result scaled."""
    inputs = ["a" if before == 1 else f"a * {before}f", "b"][: len(args)]
    result = "r" if after == 1 else f"r * {after}f"
    return _function(name, "float32", args, f"{_asm(instruction, inputs)} return {result};")


def reinterpret(dtype: str, value: Expr) -> Expr:
    """The same bits as another type. TVM's own way takes their address, which a constant lacks."""
    return _function(
        f"as_{dtype}_from", dtype, [value], f"{_type(dtype)} r; memcpy(&r, &a, sizeof r); return r;"
    )


def convert(dtype: str, value: Expr) -> Expr:
    """`value` as `dtype`. A float that becomes an integer saturates, and NaN becomes 0."""
    source, body = ir.dtype_of(value), f"return ({_type(dtype)})a;"
    if (source, dtype) == ("float32", "float64"):
        body = _unflushed("cvt.f64.f32", body, 1, gives="double")
    elif (source, dtype) == ("float64", "float32"):
        body = _unflushed("cvt.rn.f32.f64", body, 1, takes="double")
    elif "float" in source and "int" in dtype:
        low, high, kind = np.iinfo(dtype).min, np.iinfo(dtype).max, _type(dtype)
        below, above = (f"({_type(source)}){float(each)}" for each in (low, high + 1))
        ends = f"a <= {below} ? ({kind})~{high}ull : a >= {above} ? ({kind}){high}ull"
        body = f"return a != a ? 0 : {ends} : ({kind})a;"
    return _function(f"to_{dtype}_from", dtype, [value], body)
