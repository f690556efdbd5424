"""Everything that decides a kernel's machine code."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tvm_tile import ir
from tvm_tile.ops import op_attr
from tvm_tile.ops.signature import SIGNATURE
from tvm_tile.runtime.call.places import Place
from tvm_tile.toolchain.nvrtc import compiler_path
from tvm_tile.toolchain.wheels import wheel_path


def fingerprint(function: Any, place: Place) -> str:
    """A key for `function` once its whole ops are described, when it holds the plan and every constant."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("TVM_CUDA_"))
    return repr((tvm.ir.save_json(function), place.description, settings, _compilers(place.is_gpu)))


def foreign_lowerings(function: Any, place: Place) -> tuple[Any, ...]:
    """How the user's own ops in `function` are lowered. The IR holds only their names."""
    called = dict.fromkeys(call.op for call in ir.collect(function.body, ir.Call))
    own = (op for op in called if isinstance(op, tvm.ir.Op) and not op.name.startswith("tt."))
    targets = str(place.target.kind.name), "default"
    keys = [key(target) for key in (op_attr.FLowerIntrinsic, op_attr.FLegalize) for target in targets]
    return tuple(key.get(op) for op in own if SIGNATURE.get(op) is not None for key in keys)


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
