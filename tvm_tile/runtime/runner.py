"""Run on NumPy arrays with a chosen engine: on the GPU if there is one, and in the simulator otherwise."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tvm

from tvm_tile import sim
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.toolchain.driver import gpu_arch, why_no_gpu

from .arrays.passable import passable
from .arrays.transfer import as_tensor, call_on
from .call import targets


class Runner:
    """Where `engine` runs on this machine. With no engine, calls take the GPU's default.

    `arch` asks for one architecture, and `simulate=True` for the simulator even beside a GPU.
    """

    def __init__(self, engine: str | None = None, arch: str | None = None, *, simulate: bool = False) -> None:
        self.engine = engine
        wants_gpu = not simulate and engine != "cpu"
        own = gpu_arch() if wants_gpu else None
        if wants_gpu and (reason := why_no_gpu()):
            warnings.warn(f"kernels run in the simulator, since {reason}", stacklevel=2)
        self.on_gpu = own is not None and arch in (None, own) and _runs(engine, own)
        self.simulated = engine != "cpu" and not self.on_gpu
        default = "sm_90a" if engine == "wgmma" else "sm_80"
        self.arch = own if own and self.on_gpu else arch or default
        self.target = (targets.host() if engine == "cpu" else targets.cuda(self.arch)).tvm
        """What to pass to `tvm.build`."""
        self.launches: list[sim.Launch] = []
        """Those of the last run, if it was simulated."""

    def __str__(self) -> str:
        if self.engine == "cpu":
            return "the CPU"
        where = f"cuda:0, {tvm.cuda().device_name}" if self.on_gpu else "the simulator"
        return f"{where} ({self.arch})"

    def __call__(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An array call such as `tt.matmul(*args, **kwargs, engine=engine)`. The results are NumPy arrays."""
        return self._run(op, args, {"engine": self.engine, **kwargs})

    def module(self, module: Any, /, *args: Any) -> None:
        """Call a module that was built for `self.target`. What it writes ends up in the arrays."""
        self._call(module, args, [False] * len(args))

    def build(self, function: Any) -> Callable[..., None]:
        """Build a PrimFunc for `self.target`, as a function of NumPy arrays."""
        module = tvm.tirx.build(function, target=self.target)
        dense = [tvm.tirx.is_buffer_var(param) and not len(param.strides) for param in function.params]
        return lambda *args: self._call(module, args, dense)

    def _call(self, module: Any, args: tuple[Any, ...], dense: Sequence[bool]) -> None:
        with passable(args, dense) as passed:
            self._run(sim.load(module) if self.simulated else module, passed, {})

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.on_gpu:
            return call_on(tvm.cuda(), function, *args, **kwargs)
        if isinstance(function, tvm.runtime.Module | tvm.runtime.Executable):
            args = tuple(as_tensor(each) if isinstance(each, np.ndarray) else each for each in args)
        with sim.simulate(self.arch) if self.simulated else nullcontext() as simulation:
            self.launches = simulation.launches if simulation else []
            return function(*args, **kwargs)


def _runs(engine: str | None, arch: str) -> bool:
    try:
        engine_for(engine, targets.cuda(arch).tvm, None if engine == "simt" else "float16")
    except Unsupported:
        return False
    return True
