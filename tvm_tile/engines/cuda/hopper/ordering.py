"""Keep NVRTC and ptxas from moving arithmetic out of the wait that it should overlap."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda.allocation import Memory
from tvm_tile.engines.instructions import ptx
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    steps_in,
)
from tvm_tile.kernel.tree import Assign, Node

NEED = '__forceinline__ __device__ void tt_need(int r) { asm volatile("" :: "r"(r) : "memory"); }\n'


class Idle:
    """An mbarrier that never leaves its first phase, so that a wait for the one before ends at once."""

    def __init__(self, memory: Memory) -> None:
        self.barrier: Expr = tirx.address_of(memory.shared("uint64")[memory.reserve("idle", 8, 8) // 8])

    def initialise(self) -> Code:
        return ptx("mbarrier.init.shared.b64", self.barrier, ir.u32(1))

    def hold_back(self) -> Code:
        """Keep the next wait below the work before it. ptxas moves nothing across a spin loop."""
        return ir.builder.cuda.mbarrier_wait(self.barrier, 1)


def wait_for_products(running: int) -> Expr:
    """Wait until at most this many are `running`."""
    return ptx("wgmma.wait_group.sync.aligned", running)


def need_scalars(memory: Memory, earlier: list[Node], later: list[Node], copies: bool = False) -> Code:
    """Have the grid's indices and the scalars of `earlier` ready, if `later`'s steps or `copies` use them."""
    assigned = dict.fromkeys(node.stmt.buffer for node in earlier if isinstance(node, Assign))
    used = [step.stmt for step in steps_in(later) if (isinstance(step, CopyStep)) == copies]
    values = [axis for axis in memory.kernel.axes if ir.mentions(used, axis)]
    values += [each[0] for each in assigned if each in memory.definitions and ir.mentions(used, each)]
    return [
        ir.builder.cuda.func_call("tt_need", value, source_code=NEED)
        for value in values
        if ir.dtype_of(value) == "int32"
    ]
