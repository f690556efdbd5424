"""Running a Relax module on the CPU."""

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.runtime import Runner


def kernels(mod):
    """The names of the tile kernels that `main` calls, in order, and of the ops that it leaves to TVM."""
    calls = [
        each.value for each in ir.collect(mod["main"], relax.VarBinding) if isinstance(each.value, ir.Call)
    ]
    return [
        call.args[0].name_hint.rstrip("0123456789") if call.op.name == "relax.call_tir" else call.op.name
        for call in calls
    ]


def on_cpu(mod):
    machine = relax.VirtualMachine(tvm.compile(mod, Runner("cpu").target), tvm.cpu())

    def run(*arrays):
        result = machine["main"](*map(tvm.runtime.tensor, arrays))
        return result.numpy() if isinstance(result, tvm.runtime.Tensor) else [each.numpy() for each in result]

    return run
