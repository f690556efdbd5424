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
    .option("may_be_silent", bool, default=False)
    .op()
)


def checked(value: Expr, holds: Expr, message: str, may_be_silent: bool = False) -> Expr:
    """`value`, in a kernel that fails unless `holds`: with ValueError on the CPU, by an assertion on a GPU.

    ptxas runs the wgmma instructions of a kernel with an assertion one by one. So check in another kernel,
    or in a scalar that `may_be_silent`. There the producer then traps, with no message, and the consumers go
    on until that ends them, as the CPU's threads do.
    """
    holds = ir.cast("bool", holds)
    if isinstance(holds, tirx.IntImm) and holds.value:
        return value
    return call(CHECKED, value, holds, message, may_be_silent)
