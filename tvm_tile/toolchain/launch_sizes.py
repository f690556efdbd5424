"""Find the block size and dynamic shared memory of each kernel in a module's lowered host code."""

import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
_VALUE_FIELD = 15  # The field of a packed argument that holds its value, in tvm_struct_set.


@dataclass(frozen=True)
class LaunchSizes:
    """A size is None if it is only known at run time."""

    threads: int | None
    dynamic_shared_bytes: int | None


UNKNOWN = LaunchSizes(None, None)


def find_launch_sizes(host: Any, device: Any) -> dict[str, LaunchSizes]:
    """The launch of each kernel, by name, given the two IRModules that TVM generates code from."""
    kernels = {
        str(function.attrs["global_symbol"]): function
        for function in device.functions.values()
        if "tirx.kernel_launch_params" in function.attrs
    }
    slots: dict[int, Any] = {}
    found: dict[str, list[LaunchSizes]] = {}

    def visit(call: Any) -> None:
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else None
        if name == "tirx.tvm_struct_set" and _constant(call.args[2]) == _VALUE_FIELD:
            slots[call.args[1].value] = call.args[3]
        elif name == "tirx.tvm_call_packed_lowered" and call.args[0].value in kernels:
            symbol, _, begin, end = call.args
            kernel = kernels[symbol.value]
            # The sizes follow the kernel's own arguments. The other "tirx." tags are flags with no value.
            tags = kernel.attrs["tirx.kernel_launch_params"]
            tags = [tag for tag in tags if tag == _DYNAMIC_SHARED or not tag.startswith("tirx.")]
            values = [_constant(slots.get(i)) for i in range(begin.value + len(kernel.params), end.value)]
            sizes = dict(zip(tags, values, strict=False))
            block = [sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
            threads = None if None in block else math.prod(filter(None, block))
            found.setdefault(str(symbol.value), []).append(
                LaunchSizes(threads, sizes.get(_DYNAMIC_SHARED, 0))
            )

    for function in host.functions.values():
        tvm_ffi.structural_walk(function.body, (tvm.ir.Call, visit))
    return {name: each[0] if len(set(each)) == 1 else UNKNOWN for name, each in found.items()}


def _constant(expr: Any) -> int | None:
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    return int(expr.value) if isinstance(expr, tirx.IntImm) else None
