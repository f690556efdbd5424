"""Print what importing the package, and then using it, changes in a process."""

import ast
import atexit
import builtins
import json
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np
import tvm
import tvm_ffi

hooks = set()


def record(owner, name, label):
    """Python cannot list these hooks, so note who adds one."""
    stock = getattr(owner, name)

    def add(*args, **kwargs):
        if (caller := sys._getframe(1).f_globals["__name__"]).startswith("tvm_tile"):
            hooks.add(f"{label} {caller}")
        return stock(*args, **kwargs)

    setattr(owner, name, add)


def import_what_the_package_does():
    """A module of TVM's that came in with the package could not be compared."""
    for folder, _, names in os.walk(Path(__file__).parents[1] / "tvm_tile", followlinks=True):
        for name in (name for name in names if name.endswith(".py")):
            for node in ast.parse(Path(folder, name).read_text()).body:
                if not isinstance(node, ast.Import | ast.ImportFrom):
                    continue
                source = ast.unparse(node)
                if source.split()[1].split(".")[0] in ("tvm", "tvm_ffi", "tvm_ffi_orcjit"):
                    with suppress(ImportError):  # It needs PyTorch.
                        exec(source, {})


def attributes(module):
    """A module's globals, the entries of its tables, and the attributes of its own classes."""
    for name, value in list(vars(module).items()):
        path = f"{module.__name__}.{name}"
        if isinstance(value, ModuleType) or name.startswith("__"):
            continue
        yield path, value
        if type(value) is dict:
            yield from ((f"{path} {key}", each) for key, each in list(value.items()))
        elif isinstance(value, type) and value.__module__ == module.__name__:
            yield from ((f"{path}.{key}", each) for key, each in vars(value).items())


def snapshot(modules):
    """By name, the objects that must stay the same ones, and the settings that must stay equal."""
    objects = dict(pair for module in [*modules, builtins, sys, threading] for pair in attributes(module))
    objects |= {f"signal {number.name}": signal.getsignal(number) for number in signal.Signals}
    functions = tvm_ffi.registry.list_global_func_names()
    settings = {f"global function {name}": tvm.get_global_func(name).__chandle__() for name in functions}
    settings |= {f"environment {name}": value for name, value in os.environ.items()}
    settings |= dict.fromkeys([*hooks, *(f"op {name}" for name in tvm.ir.Op.list_op_names())], True)
    settings |= {
        "warnings": list(warnings.filters),
        "import": [*sys.path, *sys.meta_path],
        "numpy": np.geterr(),
    }
    settings |= {"threads": threading.active_count(), "recursion": sys.getrecursionlimit()}
    return objects, settings


def changes(before, after):
    missing = object()
    (old, old_settings), (new, new_settings) = before, after
    found = [name for name in old | new if old.get(name, missing) is not new.get(name, missing)]
    found += [
        name for name in old_settings | new_settings if old_settings.get(name) != new_settings.get(name)
    ]
    return sorted(name for name in found if not name.startswith(("sys.modules ", "sys.path_importer_cache ")))


def main():
    import_what_the_package_does()
    record(os, "register_at_fork", "fork hook")
    record(atexit, "register", "exit hook")
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] in ("tvm", "tvm_ffi")]
    start = snapshot(modules)
    import tvm_tile as tt

    imported = snapshot(modules)
    x = np.ones((16, 16), "float16")
    tt.matmul(x, x)
    with tt.simulate("sm_80"):
        tt.matmul(x, x)
    print(json.dumps({"import": changes(start, imported), "use": changes(imported, snapshot(modules))}))
