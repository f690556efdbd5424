"""What a CPU target's vector unit offers."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
from tvm.target import codegen


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    registers: int
    converts_halves: bool = False
    """Whether one instruction converts between float16 and float32."""
    paired: tuple[str, ...] = ()
    """The dtypes for which one instruction multiplies and adds two neighbours in each 32-bit lane."""
    has_vnni: bool = False
    """Whether one instruction does that for four bytes, those of one operand being unsigned."""
    unroll: int = 4
    """Steps in each turn of a large register tile's loop."""


def isa_of(target: Any) -> Isa:
    return _isa(str(target))


@cache
def _isa(text: str) -> Isa:
    target = tvm.target.Target(text)

    def has(*features: str) -> bool:
        return bool(codegen.llvm_cpu_has_features(list(features), target))

    triple = str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))
    if triple.startswith(("aarch64", "arm64")):
        return Isa("neon", vector_bytes=16, registers=32, converts_halves=True, unroll=1)  # More would spill.
    if triple.startswith("x86_64") and has("avx512f", "avx512bw"):
        has_bf16 = has("avx512bf16")
        return Isa(
            "avx512_bf16" if has_bf16 else "avx512",
            vector_bytes=64,
            registers=32,
            converts_halves=True,
            paired=("int8", "bfloat16", "float8_e4m3fn", "float8_e5m2") if has_bf16 else ("int8",),
            has_vnni=has("avx512vnni"),
        )
    if triple.startswith("x86_64") and has("avx2", "f16c"):
        return Isa("avx2", vector_bytes=32, registers=16, converts_halves=True, paired=("int8",))
    return Isa("baseline", vector_bytes=16, registers=16)
