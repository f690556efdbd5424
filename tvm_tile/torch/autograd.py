"""How a custom op meets autograd: what its forward pass keeps, and what its backward function is given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._library.autograd import Info, make_autograd_impl

Call = SimpleNamespace
"""An array call's arguments by name, and `needs`, the names of the inputs that want a gradient.

In the backward pass it also has each output `y`, and its gradient `d_y`.
"""
Backward = Callable[[Call], dict[str, Any]]
"""The gradients of the inputs, by name. None is zero."""
Saves = Collection[str] | Callable[[Call], Collection[str]] | None
"""The inputs and outputs whose elements a backward function reads. None is all the inputs."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor without its elements, such as one that the forward pass did not keep."""

    shape: torch.Size
    dtype: torch.dtype
    strides: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self, axis: int) -> int:
        return self.strides[axis]


@dataclass(frozen=True)
class Gradient:
    """The autograd of one op in `torch.ops.tvm_tile`."""

    name: str
    parameters: Sequence[str]
    """The schema's."""
    decode: Callable[[Sequence[Any]], dict[str, Any]]
    """From the schema's arguments to all those of the array call."""
    required: Sequence[str]
    optional: dict[str, bool]
    """The optional outputs, and whether this op returns each."""
    function: Backward | None
    saves: Saves

    @property
    def outputs(self) -> list[str]:
        return [*self.required, *(name for name, is_returned in self.optional.items() if is_returned)]

    def call_of(self, args: Sequence[Any]) -> Call:
        arguments = self.decode(args)
        needs = {name for name, value in arguments.items() if torch._C._any_requires_grad(value)}
        return Call(**arguments, needs=needs)

    def saved_names(self, call: Call) -> Collection[str]:
        if self.function is None:
            return ()
        if self.saves is None:
            return self.parameters
        return self.saves(call) if callable(self.saves) else self.saves

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call = self.call_of(inputs)
        names = self.saved_names(call)
        results = dict(zip(self.outputs, output if isinstance(output, tuple) else [output], strict=True))
        values = vars(call) | dict.fromkeys(self.optional) | results
        tensors = {name: found for name, value in values.items() if (found := _tensors_in(value))}
        ctx.saved_names = [name for name in tensors if name in names]
        ctx.save_for_backward(*(each for name in ctx.saved_names for each in tensors[name]))
        ctx.values = values | {
            name: _with_tensors(values[name], map(_info, x)) for name, x in tensors.items()
        }
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        if self.function is None:
            no_gradient(self.name)
        found: dict[str, Any] = {}
        if any(each is not None for each in given):
            found = self.function(self._restored(ctx, given))
            for name in sorted(ctx.values["needs"] - found.keys()):
                no_gradient(self.name, f" for {name}")
        gradients: list[Any] = []
        # PyTorch leaves out the last arguments if they have their defaults.
        for name, needs in zip(self.parameters, ctx.needs_input_grad, strict=False):
            if isinstance(needs, list):
                gradients.append(list(found.get(name) or [None for _ in needs]))
            else:
                gradients.append(found.get(name) if needs else None)
        return tuple(gradients)

    def _restored(self, ctx: Any, given: Sequence[Tensor | None]) -> Call:
        saved = iter(ctx.saved_tensors)
        values = ctx.values | {name: _with_tensors(ctx.values[name], saved) for name in ctx.saved_names}
        gradients = dict.fromkeys(self.optional) | dict(zip(self.outputs, given, strict=True))
        some = next(each for each in given if each is not None)
        for name in self.required:
            if gradients[name] is None and values[name].dtype.is_floating_point:
                gradients[name] = some.new_zeros(values[name].shape, dtype=values[name].dtype)
        return Call(**values, **{f"d_{name}": each for name, each in gradients.items()})

    def kernel(self, op: Any, below: Callable[..., Any], fullest: Callable[[], Any]) -> Callable[..., Any]:
        """What `torch.library.register_autograd` registers, with two changes.

        A call with no gradient to record, and with nothing between it and the device, goes straight to
        `below`. One that must save an output which `op` lacks goes to `fullest()`, which has them all.
        """
        general = make_autograd_impl(op, Info(self.backward, self.keep))
        needs_grad, is_grad_enabled = torch._C._any_requires_grad, torch.is_grad_enabled
        lacking = self.optional.keys() - self.outputs
        is_plain: dict[int, bool] = {}

        def record(keys: Any, *args: Any) -> Any:
            if lacking.isdisjoint(self.saved_names(self.call_of(args)) if lacking else ()):
                return general(keys, *args)
            results = dict(zip([*self.required, *self.optional], fullest()(*args), strict=True))
            wanted = tuple(results[name] for name in self.outputs)
            return wanted[0] if len(wanted) == 1 else wanted

        def run(keys: Any, *args: Any) -> Any:
            if is_grad_enabled() and needs_grad(*args):
                return record(keys, *args)
            bits = keys.raw_repr()
            if bits not in is_plain:
                following = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
                is_plain[bits] = following in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
            return below(*args) if is_plain[bits] else general(keys, *args)

        return untraced(run)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a function and all that it calls. `torch.compiler.disable` would slow each call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def _tensors_in(value: Any) -> Sequence[Tensor]:
    """A schema's value is a tensor, a list of them, or has none. PyTorch's pytrees would take far longer."""
    if isinstance(value, Tensor):
        return [value]
    return value if isinstance(value, list) and value and isinstance(value[0], Tensor) else []


def _with_tensors(value: Any, others: Iterator[Any]) -> Any:
    """A tensor or a list of them, with the next of `others` for each."""
    return [next(others) for _ in value] if isinstance(value, list) else next(others)


def _info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tensor.shape, tensor.dtype, tensor.stride())


def no_gradient(name: str, detail: str = "") -> NoReturn:
    raise NotImplementedError(
        f"tvm_tile.{name} has no gradient{detail}. "
        "Run or compile it under torch.no_grad(), or detach its inputs"
    )
