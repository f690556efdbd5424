"""What an op's `prepare` function works with: it reads the arguments, and lists results and calls."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_tile.dlpack import CPU, CUDA, Device
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.arrays.kinds import Kind, kind_of
from tvm_tile.runtime.arrays.pointers import may_repeat
from tvm_tile.schedules.common.views import View

from .function_call import FunctionCall
from .op_call import OpCall
from .targets import Target, show, target_for

Call = OpCall | FunctionCall


class Job:
    """One call. `prepare` sees no data, so what it decides serves every call with the same layouts."""

    kind: Kind
    target: Target
    """These are known once the first array has been read."""

    def __init__(self, arguments: dict[str, Any], numbers: Mapping[str, Any], target: Target | None) -> None:
        self.arguments = dict(arguments)
        self.device: Device = CPU, 0
        self.arrays: dict[str, tuple[Kind, View]] = {}
        self.inputs: list[str] = []
        self.outs: list[str] = []
        """The caller's arrays that are written."""
        self.updated: list[str] = []
        """Those of them that are also read."""
        self.numbers = dict(numbers)
        """The arguments that a kernel takes as it is launched, so that they decide nothing."""
        self.alignments: dict[str, int] = {}
        """The bytes to which these arrays must be aligned. One that is not, or is not dense, is copied."""
        self.made: list[str] = []
        self.checks: list[OpCall] = []
        self.calls: list[Call] = []
        self.variant: Callable[[dict[str, Any]], Hashable] | None = None
        """If `prepare` looked at more than layouts, the function of the arguments that gives what it saw."""
        self._first: str | None = None
        self._given_target = target

    def __getitem__(self, name: str) -> Any:
        """A constant argument."""
        if self.is_array(name):
            raise TypeError(f"{name} must be a plain value, not an array")
        return self.arguments[name]

    def is_array(self, name: str) -> bool:
        return kind_of(type(self.arguments.get(name))) is not None

    def array(self, name: str) -> View:
        """An input."""
        if name not in self.arrays:
            if isinstance(self.arguments[name], list | tuple | int | float | np.generic):
                self.arguments[name] = self._beside_arrays(name, np.asarray(self.arguments[name]))
            self.arguments[name] = self._kind(name).admit(name, self.arguments[name])
            self._add(name)
            self.inputs.append(name)
        return self.arrays[name][1]

    def result(self, name: str, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> View:
        """The caller's array `name` if there is one, and else a new one. Temporaries are made so too.

        A new one has its axes in memory in this `order`.
        """
        if self.arguments.get(name) is None:
            self.made.append(name)
            view = View.dense(name, dtype, shape if order is None else [shape[axis] for axis in order])
            view = view if order is None else view.take(np.argsort(order).tolist())
            self.arrays[name] = self.kind, view
            return view
        view = self.output(name)
        if view.shape != tuple(shape):
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {view.shape}")
        if view.dtype != dtype:
            raise TypeError(f"{name} must have the dtype {dtype}, not {view.dtype}")
        return view

    def output(self, name: str, is_read: bool = False) -> View:
        """An array of the caller's that is written."""
        kind, array = self._kind(name), self.arguments[name]
        if kind.admit(name, array) is not array:
            raise ValueError(f"{name} must hold its elements as they are: aligned, and in native byte order")
        view = self._add(name)
        if not kind.is_writable(array):
            raise ValueError(f"{name} is read-only")
        if may_repeat(view):
            raise ValueError(f"{name} overlaps itself: its shape is {view.shape}, its strides {view.strides}")
        self.outs.append(name)
        if is_read:
            self.updated.append(name)
        return view

    def locate(self, name: str) -> None:
        """Let this array decide where the call runs, and the kind of its results."""
        kind = self._kind(name)
        engine = self["engine"] or getattr(self.arguments.get("plan"), "engine", None)
        self._first, self.kind, self.device = name, kind, kind.device(self.arguments[name])
        self.target = self._given_target or target_for(name, self.device, engine)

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
        if self._first is None:
            self.locate(name)
        elif (device := kind.device(array)) != self.device:
            raise ValueError(f"{name} is on {show(device)}, but {self._first} is on {show(self.device)}")
        self.arrays[name] = kind, kind.view(name, array)
        return self.arrays[name][1]
