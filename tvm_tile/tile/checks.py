"""A test that a kernel makes of its data, and that stops it."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call

from .primitives import pure

CHECKED = (
    pure("tt.checked", "`value` if the condition holds. If not, the kernel fails with the message.")
    .arg("value")
    .arg("holds", dtype="bool")
    .option("message", str)
    .op()
)


def checked(value: Expr, holds: Expr, message: str) -> Expr:
    """`value`, in a kernel that fails unless `holds`: with ValueError on the CPU, by an assertion on a GPU.

    Where an engine's `checks_freely` is false, check in a kernel that has no product.
    """
    holds = ir.cast("bool", holds)
    if isinstance(holds, tirx.IntImm) and holds.value:
        return value
    return call(CHECKED, value, holds, message)
