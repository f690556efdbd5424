"""Build a model as the manual does, and time the build."""

import time
from collections.abc import Callable
from typing import Any

import torch
import tvm
from tvm import relax

from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program
from tvm_tile.runtime import Runner


def build(imported: Callable[[], Any]) -> tuple[Callable[..., Any], str]:
    """A function from torch tensors to the model's first output, and how long each step took."""
    target, marks = Runner("cpu").target, [time.process_time()]
    mod = imported()
    marks.append(time.process_time())
    with target:
        mod = DispatchTileKernels()(mod)
    marks.append(time.process_time())
    main = relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())["main"]
    marks.append(time.process_time())

    def run(*inputs: torch.Tensor) -> Any:
        result = main(*inputs)
        return result if hasattr(result, "__dlpack__") else result[0]

    steps = zip(("import", "pass", "compile"), marks, marks[1:], strict=False)
    return run, "Built in " + ", ".join(f"{stop - start:.1f} s ({name})" for name, start, stop in steps)


def build_exported(
    model: torch.nn.Module, inputs: tuple[Any, ...], **options: Any
) -> tuple[Callable[..., Any], str]:
    return build(lambda: from_exported_program(torch.export.export(model, inputs, **options)))
