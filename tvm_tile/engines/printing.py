"""The line that `tile.print()` gives for an element. It is the same on every engine."""

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.kernel.steps import PrintStep
from tvm_tile.kernel.tree import Kernel


def printf_arguments(kernel: Kernel, step: PrintStep) -> tuple[str, list[Expr]]:
    """The template and the values of a `printf` for a line such as `block (0, 1): s[3, 5] = 0.25`."""
    conversion, wide = _conversion(ir.dtype_of(step.value))
    block = ", ".join("%d" for _ in kernel.axes)
    position = ", ".join("%d" for _ in step.position)
    label = step.label.replace("%", "%%")
    template = f"block ({block}): {label}[{position}] = {conversion}\n"
    return template, [*kernel.axes, *step.position, ir.cast(wide, step.value)]


def _conversion(dtype: str) -> tuple[str, str]:
    """How `printf` shows a dtype, and the dtype in which it takes the value."""
    if dtype == "float64":
        return "%.16g", "float64"
    if "float" in dtype:
        return "%.7g", "float64"
    return ("%llu", "uint64") if dtype == "uint64" else ("%lld", "int64")
