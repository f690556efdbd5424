"""Everything that decides a kernel's machine code."""

import hashlib
import inspect
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tvm_tile import ir
from tvm_tile.ops import AttrKey, op_attr
from tvm_tile.ops.signature import SIGNATURE
from tvm_tile.runtime.call.targets import Target
from tvm_tile.tile.keys import EXPAND
from tvm_tile.toolchain.nvrtc import compiler_path
from tvm_tile.toolchain.wheels import wheel_path


def fingerprint(function: Any, target: Target) -> str:
    """A key for `function` once its whole ops are described, when it holds the plan and every constant."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("TVM_CUDA_"))
    return repr((tvm.ir.save_json(function), target.description, settings, _compilers(target.is_gpu)))


def foreign_lowerings(function: Any, target: Target) -> tuple[Any, ...]:
    """The functions from outside this package that lower the ops in `function`. The IR holds only names."""
    called = dict.fromkeys(call.op for call in ir.collect(function.body, ir.Call))
    ops = [op for op in called if isinstance(op, tvm.ir.Op) and SIGNATURE.get(op) is not None]
    kinds = str(target.tvm.kind.name), "default"
    keys: list[AttrKey[Any]] = [EXPAND]
    keys += [key(kind) for key in (op_attr.FLowerIntrinsic, op_attr.FLegalize) for kind in kinds]
    rules = [key.get(op) for op in ops for key in keys]
    return tuple(rule for rule in rules if rule is not None and not _is_in_package(rule))


def _is_in_package(rule: Any) -> bool:
    """Whether a function is defined in this package, whose source is part of every fingerprint."""
    if isinstance(rule, partial):
        return _is_in_package(rule.func) and not any(map(callable, (*rule.args, *rule.keywords.values())))
    return inspect.isfunction(rule) and rule.__module__.partition(".")[0] == "tvm_tile"


@cache
def _compilers(on_gpu: bool) -> tuple[str, ...]:
    # This package counts by its source, since a checkout changes without a new version number.
    package = Path(__file__).parents[2]
    source = hashlib.sha256()
    for folder, _, names in sorted(os.walk(package, followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            source.update(Path(folder, name).read_bytes())
    # A toolkit's files have no version that Python can ask for, but their sizes change with it.
    cuda = [compiler_path(), wheel_path("nvidia-cuda-runtime", "include") / "cuda_fp16.hpp"] if on_gpu else []
    return source.hexdigest(), tvm.__version__, tvm_ffi.__version__, *(str(p.stat().st_size) for p in cuda)
