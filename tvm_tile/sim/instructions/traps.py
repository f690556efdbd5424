"""`trap`, and the calls behind `assert` and `printf`. The parser inlines every function that has a body."""

import re

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.addresses import LOCAL_WINDOW
from tvm_tile.sim.syntax import Symbol

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(?:h*|(l*))([diuoxXcspeEfFgG%])")


@handles("trap", "brkpt")
def trap(d: Decoder) -> Run:
    def run(m: Machine) -> None:
        printed = m.printed.get(int(m.group.threads[0]), "").strip()
        raise Fault("trap", printed or "the kernel stops itself")

    return run


@handles("call")
def call(d: Decoder) -> Run:
    d.flag("uni")
    if Symbol("__assertfail") in d.operands:
        return _failed_assertion(d)
    if Symbol("vprintf") in d.operands:
        return _printf(d)
    raise d.unknown("the function is external or recursive")


def _failed_assertion(d: Decoder) -> Run:
    def run(m: Machine) -> None:
        thread = int(m.group.threads[0])
        message = m.global_memory.text(_argument(d, m, 0, thread), thread)
        printed = m.printed.get(thread, "").strip()
        raise Fault("trap", f"assertion failed: {message}{printed and ', after printing ' + printed}")

    return run


def _printf(d: Decoder) -> Run:
    def run(m: Machine) -> None:
        for thread in m.group.threads.tolist():
            template, values = (_argument(d, m, n, thread) for n in range(2))
            m.printed[thread] = _format(m, m.global_memory.text(template, thread), values, thread)
            print(m.printed[thread], end="")

    return run


def _local(m: Machine, address: int, dtype: str, thread: int) -> int | float:
    unit = m.local.load(np.array([address]), np.dtype(dtype).itemsize, np.array([thread]))
    value: int | float = unit.view(dtype).item()
    return value


def _argument(d: Decoder, m: Machine, position: int, thread: int) -> int:
    """One of the call's pointer arguments."""
    parameter = d.items(d.operands[-1])[position]
    assert isinstance(parameter, Symbol)
    return int(_local(m, m.setup.symbols[parameter.name], "i8", thread))


def _format(m: Machine, template: str, values: int, thread: int) -> str:
    """`values` is the generic address of the arguments, each aligned to its size, in local memory."""
    address = values - LOCAL_WINDOW

    def convert(found: re.Match[str]) -> str:
        nonlocal address
        flags, long, kind = found.groups()
        if kind == "%":
            return "%"
        integer_letter = "i" if kind in "di" else "u"
        letter = "f" if kind in "eEfFgG" else integer_letter
        size = 8 if long or letter == "f" or kind in "sp" else 4
        address += -address % size
        value = _local(m, address, f"{letter}{size}", thread)
        address += size
        if kind == "s":
            return f"%{flags}s" % m.global_memory.text(int(value), thread)
        return (f"%#{flags}x" if kind == "p" else f"%{flags}{kind}") % value

    return _CONVERSION.sub(convert, template)
