"""An atomic merge that the hardware has no instruction for, as a loop of compare-and-swap."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr


def merge_by_swaps(
    bits: str,
    read: Callable[[Expr], Code],
    merge: Callable[[Expr, Expr], Code],
    swap: Callable[[Expr, Expr, Expr], Code],
) -> Code:
    """Each function sets its first argument, a variable of the unsigned dtype `bits`.

    `read(old)` reads the element atomically, `merge(new, old)` works out what is to replace it, and
    `swap(found, old, new)` replaces it if it is still `old`. A merge that changes nothing writes nothing.
    """
    (declare_old, old), (declare_new, new), (declare_found, found) = (
        ir.variable(name, ir.cast(bits, 0)) for name in ("old", "merged", "found")
    )
    again = ir.assign(old, found), merge(new, old)
    attempt = ir.seq(swap(found, old, new), ir.when(found == old, ir.assign(old, new), again))
    start = read(old), merge(new, old)
    return declare_old, declare_new, declare_found, start, tirx.While(tirx.NE(new, old), attempt)
