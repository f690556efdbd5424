"""The few LLVM instructions that TIR has no word for. Each is a function that LLVM inlines."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt

from .isa import Isa
from .vector.vectors import element_type, lanes_of, vector_type

_DEFINITIONS = {
    "tvm_tile_take": """
        define i64 @tvm_tile_take(ptr %counter, i64 %count) {
          %old = atomicrmw add ptr %counter, i64 %count monotonic
          ret i64 %old
        }""",
    "tvm_tile_no_copies": """
        declare void @llvm.sideeffect()
        define void @tvm_tile_no_copies() {
          call void @llvm.sideeffect() noduplicate
          ret void
        }""",
    "tvm_tile_opaque": """
        define i64 @tvm_tile_opaque(i64 %word) alwaysinline {
          %same = call i64 asm "", "=r,0"(i64 %word) nounwind willreturn memory(none)
          ret i64 %same
        }""",
    "tvm_tile_dot_bf16": """
        declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
        define <16 x float> @tvm_tile_dot_bf16(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {
          %x = bitcast <16 x i32> %a to <32 x bfloat>
          %y = bitcast <16 x i32> %b to <32 x bfloat>
          %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
            <16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
          ret <16 x float> %sum
        }""",
    "tvm_tile_dot_bytes": """
        declare <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32>, <16 x i32>, <16 x i32>)
        define <16 x i32> @tvm_tile_dot_bytes(<16 x i32> %c, <16 x i32> %a, <16 x i32> %b) {
          %sum = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32> %c, <16 x i32> %a, <16 x i32> %b)
          ret <16 x i32> %sum
        }""",
}
_WRAPPING = """
    define {type} @{name}({type} %a, {type} %b) alwaysinline {{
      %result = {operation} {type} %a, %b
      ret {type} %result
    }}"""
_IN_ORDER = """
    define {type} @{name}({type} %vector) alwaysinline {{
      %same = call {type} asm sideeffect "", "=v,0"({type} %vector)
        nounwind willreturn memory(inaccessiblemem: readwrite)
      ret {type} %same
    }}"""
_CLOBBER = """
    define void @{name}() alwaysinline {{
      call void asm sideeffect "", "{registers}"() nounwind willreturn memory(inaccessiblemem: readwrite)
      ret void
    }}"""
_X86_SCALARS = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
_REGISTERS = {
    "tvm_tile_vacate_avx2": (*_X86_SCALARS, *(f"xmm{n}" for n in range(16))),
    "tvm_tile_vacate_avx512": (*_X86_SCALARS, *(f"xmm{n}" for n in range(32))),
    "tvm_tile_vacate_neon": tuple(f"v{n}" for n in range(32)),
}
_ATOMICS = {
    "tvm_tile_read": """
        define {type} @{name}(ptr %cell) alwaysinline {{
          %value = load atomic {type}, ptr %cell monotonic, align {size}
          ret {type} %value
        }}""",
    "tvm_tile_swap": """
        define {type} @{name}(ptr %cell, {type} %old, {type} %new) alwaysinline {{
          %outcome = cmpxchg ptr %cell, {type} %old, {type} %new monotonic monotonic
          %found = extractvalue {{ {type}, i1 }} %outcome, 0
          ret {type} %found
        }}""",
}
_PRINTF = "tvm_tile_printf_"
"""The start of a function's name. The types of the values that it prints follow."""
_TYPES = {"int32": "i32", "int64": "i64", "uint64": "i64", "float32": "float", "float64": "double"}
_DOT_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_DOT_INT16 = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def with_definitions(code: Stmt) -> Stmt:
    """`code` with the definitions of the instructions that it uses."""
    names = {each.value for each in ir.collect(code, tvm.ir.StringImm)}
    source = "".join(text for name, text in _DEFINITIONS.items() if name in names)
    for name in sorted(names):
        family, _, bits = name.rpartition("_uint")
        if family in _ATOMICS:
            source += _ATOMICS[family].format(name=name, type=f"i{bits}", size=int(bits) // 8)
        if name in _REGISTERS:
            source += _CLOBBER.format(name=name, registers=",".join(f"~{{{x}}}" for x in _REGISTERS[name]))
        if name.startswith("tvm_tile_in_order_"):
            element, lanes = name.rpartition("_")[2].split("x")
            source += _IN_ORDER.format(name=name, type=f"<{lanes} x {element}>")
        match = re.fullmatch(r"tvm_tile_(add|sub|mul)_(i\d+)x(\d+)", name)
        if match is None:
            continue
        operation, element, lanes = match.groups()
        kind = element if lanes == "1" else f"<{lanes} x {element}>"
        source += _WRAPPING.format(name=name, operation=operation, type=kind)
    source += _define_printf(sorted(name for name in names if name.startswith(_PRINTF)))
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(source), code)


def _define_printf(names: Sequence[str]) -> str:
    """TVM cannot call a variadic function. `dprintf` has no buffer, so a line is out before any crash."""
    source = "\ndeclare i32 @dprintf(i32, ptr, ...)" if names else ""
    for name in names:
        values = ", ".join(f"{kind} %v{n}" for n, kind in enumerate(name.removeprefix(_PRINTF).split("_")))
        source += f"""
            define void @{name}(ptr %template, {values}) {{
              call i32 (i32, ptr, ...) @dprintf(i32 1, ptr %template, {values})
              ret void
            }}"""
    return source


def printf(template: str, values: Sequence[Expr]) -> Stmt:
    """Write to the standard output."""
    name = _PRINTF + "_".join(_TYPES[ir.dtype_of(each)] for each in values)
    return tirx.Evaluate(tirx.call_extern("void", name, template, *values))


def is_printf(stmt: Stmt) -> bool:
    is_extern = ir.is_call_of(stmt, tvm.ir.Op.get("tirx.call_extern"))
    return is_extern and stmt.value.args[0].value.startswith(_PRINTF)


def take(counter: Expr, count: Expr) -> Expr:
    """Add to an int64 that threads share, and give its old value."""
    return tirx.call_extern("int64", "tvm_tile_take", counter, ir.i64(count))


def read_atomically(bits: str, cell: Expr) -> Expr:
    """The unsigned integer at an address that other threads may be changing."""
    return tirx.call_extern(bits, f"tvm_tile_read_{bits}", cell)


def compare_and_swap(cell: Expr, old: Expr, new: Expr) -> Expr:
    """Replace an unsigned integer that threads share, if it is still `old`, and give what was found."""
    return tirx.call_extern(ir.dtype_of(old), f"tvm_tile_swap_{ir.dtype_of(old)}", cell, old, new)


def wrapping(operation: str, a: Expr, b: Expr) -> Expr:
    """The "add", "sub" or "mul" of integers. TVM would promise LLVM that it never overflows."""
    bits = 8 * ir.itemsize(element_type(a))
    return tirx.call_pure_extern(a.ty, f"tvm_tile_{operation}_i{bits}x{lanes_of(a)}", a, b)


def rolled(extent: Expr, body: Callable[[Expr], Code], name: str) -> Stmt:
    """A loop that LLVM must not unroll. That would take it long, and would spill a microkernel's sums."""
    return ir.loop(extent, lambda n: [tirx.call_extern("void", "tvm_tile_no_copies"), body(n)], name)


def in_order(vector: Expr) -> Expr:
    """An x86 vector, computed before any later load. LLVM would start many loads first, and spill them."""
    name = f"tvm_tile_in_order_{_TYPES[element_type(vector)]}x{lanes_of(vector)}"
    return tirx.call_extern(vector.ty, name, vector)


def vacate(isa: Isa) -> Code:
    """Move every value out of the registers. Between two of these, a loop has them all to itself.

    LLVM would keep values of the loops around a microkernel in registers, and spill its sums.
    """
    name = f"tvm_tile_vacate_{isa.name.removesuffix('_bf16')}"
    return tirx.call_extern("void", name) if name in _REGISTERS else None


def add_pair_products(total: Expr, a: Expr, b: Expr) -> Expr:
    """`total` plus two products in each lane: of bfloat16 if it is float32, and else of int16."""
    if element_type(total) == "float32":
        return tirx.call_pure_extern(total.ty, "tvm_tile_dot_bf16", total, a, b)
    a, b = (tirx.reinterpret(vector_type("int16", 2 * lanes_of(total)), each) for each in (a, b))
    return tirx.call_llvm_pure_intrin(total.ty, _DOT_INT16[lanes_of(total)], a, b) + total


def add_quad_products(total: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """`total` plus four products of bytes in each lane."""
    return tirx.call_pure_extern(total.ty, "tvm_tile_dot_bytes", total, unsigned, signed)


def multiply_byte_pairs(unsigned: Expr, signed: Expr) -> Expr:
    """Two products of bytes in each 16-bit half of a lane. A sum beyond int16 saturates."""
    lanes = lanes_of(unsigned)
    a, b = (tirx.reinterpret(vector_type("int8", 4 * lanes), each) for each in (unsigned, signed))
    return tirx.call_llvm_pure_intrin(vector_type("int16", 2 * lanes), _DOT_BYTES[lanes], a, b)


def opaque(word: Expr) -> Expr:
    """An int64 whose value LLVM cannot see, so that it keeps the arithmetic on it as written."""
    return tirx.call_pure_extern("int64", "tvm_tile_opaque", ir.i64(word))


def prefetch(element: Expr, level: Literal[1, 2] = 2) -> Expr:
    """Start to fetch an element's line into a level of the cache. Its address need not be valid.

    L2 can wait for more lines at once, and lines that would share a set of L1 push nothing out there.
    """
    for_reading, locality, as_data = 0, 4 - level, 1
    return tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(element), for_reading, locality, as_data)
