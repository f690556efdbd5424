"""What an op's `prepare` function works with: it reads the arguments, and lists results and calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_tile.dlpack import CPU, CUDA, Device
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.arrays.kinds import Kind, kind_of
from tvm_tile.runtime.arrays.pointers import may_repeat
from tvm_tile.schedules.common.views import View

from .op_call import OpCall
from .targets import Target, show, target_for


class Job:
    """One call. `prepare` sees no data, so what it decides serves every call with the same layouts."""

    target: Target
    """Known once the first array has been read."""

    def __init__(self, arguments: dict[str, Any], target: Target | None = None) -> None:
        self.arguments = dict(arguments)
        self.device: Device = CPU, 0
        self.arrays: dict[str, tuple[Kind, View]] = {}
        self.inputs: list[str] = []
        self.outs: list[str] = []
        """The caller's arrays that are written."""
        self.made: list[str] = []
        self.checks: list[OpCall] = []
        self.calls: list[OpCall] = []
        self._given_target = target

    def __getitem__(self, name: str) -> Any:
        """A constant argument."""
        if self.is_array(name):
            raise TypeError(f"{name} must be a plain value, not an array")
        return self.arguments[name]

    def is_array(self, name: str) -> bool:
        return kind_of(type(self.arguments.get(name))) is not None

    def array(self, name: str) -> View:
        """An input. The first one decides where the call runs, and the kind of its results."""
        if name not in self.arrays:
            if isinstance(self.arguments[name], list | tuple | int | float | np.generic):
                self.arguments[name] = self._beside_arrays(name, np.asarray(self.arguments[name]))
            self.arguments[name] = self._kind(name).admit(name, self.arguments[name])
            self._add(name)
            self.inputs.append(name)
        return self.arrays[name][1]

    def result(self, name: str, shape: Sequence[int], dtype: str) -> View:
        """The caller's array `name` if there is one, and else a new one. Temporaries are made so too."""
        array = self.arguments.get(name)
        if array is None:
            self.made.append(name)
            self.arrays[name] = self.arrays[self.inputs[0]][0], View.dense(name, dtype, shape)
            return self.arrays[name][1]
        kind = self._kind(name)
        if kind.admit(name, array) is not array:
            raise ValueError(f"{name} must hold its elements as they are: aligned, and in native byte order")
        view = self._add(name)
        if view.shape != tuple(shape):
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {view.shape}")
        if view.dtype != dtype:
            raise TypeError(f"{name} must have the dtype {dtype}, not {view.dtype}")
        if not kind.is_writable(array):
            raise ValueError(f"{name} is read-only")
        if may_repeat(view):
            raise ValueError(f"{name} overlaps itself: its shape is {view.shape}, its strides {view.strides}")
        self.outs.append(name)
        return view

    def check(self, op: Any, /, **arguments: Any) -> None:
        """Have the op's validators explain any later failure, with the shapes as the caller knows them.

        They are too slow to run for each new length. A kernel keeps the same rules, and refuses at launch.
        """
        self.checks.append(OpCall(op, arguments))

    def call(self, op: Any, /, **arguments: Any) -> None:
        """Run a whole op, given as its declaration or as a function that makes its call, on views."""
        self.calls.append(OpCall(op, arguments))

    def _beside_arrays(self, name: str, values: NDArray[Any]) -> Any:
        """A list or a number, put on the GPU if the call's arrays are there."""
        dtype_name(name, values.dtype)
        for array in self.arguments.values():
            if (kind := kind_of(type(array))) and (device := kind.device(array))[0] == CUDA:
                return kind.from_numpy(values, device)
        return values

    def _kind(self, name: str) -> Kind:
        kind = kind_of(cls := type(self.arguments[name]))
        if kind is None:
            raise TypeError(
                f"{name} must be a NumPy array, a torch tensor or a tvm.runtime.Tensor, not {cls.__name__}"
            )
        return kind

    def _add(self, name: str) -> View:
        kind, array = self._kind(name), self.arguments[name]
        device = kind.device(array)
        if not self.arrays:
            engine = self["engine"] or getattr(self.arguments.get("plan"), "engine", None)
            self.device, self.target = device, self._given_target or target_for(name, device, engine)
        elif device != self.device:
            raise ValueError(f"{name} is on {show(device)}, but {self.inputs[0]} is on {show(self.device)}")
        self.arrays[name] = kind, kind.view(name, array)
        return self.arrays[name][1]
