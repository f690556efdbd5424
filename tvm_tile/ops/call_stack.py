"""Spare `@T.prim_func` the source of every frame on the stack.

For each frame that has no file, as under `import` or `exec`, `inspect.stack` searches all loaded modules.
"""

import inspect
import sys
from types import FrameType, SimpleNamespace

from tvm.tirx.script.parser import entry

_CLASS_STATEMENT = 2
"""The one frame whose source TVM reads, to see whether the function is part of an `@I.ir_module`."""


def _stack() -> list[inspect.FrameInfo]:
    found: list[inspect.FrameInfo] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        lines = inspect.getframeinfo(frame).code_context if len(found) == _CLASS_STATEMENT else None
        found.append(inspect.FrameInfo(frame, code.co_filename, frame.f_lineno, code.co_name, lines, None))
        frame = frame.f_back
    return found


def install() -> None:
    entry.inspect = SimpleNamespace(**vars(inspect) | {"stack": _stack})
