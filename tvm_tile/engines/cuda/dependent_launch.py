"""Programmatic dependent launch: from sm_90 on, a kernel starts while the one before it is still ending."""

from typing import Any

from tvm_tile.engines.instructions import ptx
from tvm_tile.ir import Code
from tvm_tile.kernel.tree import Kernel
from tvm_tile.toolchain.archs import has_clusters

_FLAG = "tirx.use_programtic_dependent_launch"  # The spelling is TVM's.


def is_available(target: Any) -> bool:
    """It came with clusters, and every architecture has both or neither."""
    return target.kind.name == "cuda" and has_clusters(str(target.arch))


def wait_for_earlier_kernels(kernel: Kernel) -> Code:
    """Every thread runs this before it touches global memory. The next kernel may then start its set-up.

    Without `launch_dependents`, that waits until all of this kernel's blocks have ended.
    """
    signal = ptx("griddepcontrol.launch_dependents") if kernel.options.launch_dependents else None
    return ptx("griddepcontrol.wait"), signal


def request(launcher: Any) -> Any:
    """A host function whose kernels are launched as dependents."""
    return launcher.with_attr("tirx.kernel_launch_params", [_FLAG])


def without_read_only_loads(kernel: Any) -> Any:
    """`__restrict__` promises that no earlier kernel is still writing, so loads could pass the wait."""
    return kernel.without_attr("tirx.noalias")
