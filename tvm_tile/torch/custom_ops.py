"""A declared op in `torch.ops.tvm_tile`: its schema, its kernel, its fake, and the function that calls it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, product
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.call.array_call import ArrayCall, array_call
from tvm_tile.runtime.call.generated import make_function
from tvm_tile.schedules.common.fields import Field
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import WholeOp

from . import dtensor
from .autograd import Backward, Gradient, Saves, no_gradient, untraced
from .schemas import Encoding, encoding_of

_libraries: dict[str, Any] = {}


def _device_of(tensor: Any) -> str:
    return "cuda" if getattr(tensor, "is_cuda", False) else "cpu"


def promote(*tensors: Any) -> Sequence[Any]:
    """Under `torch.autocast`, the tensors in their widest dtype. Any but the first may be None."""
    if not torch.is_autocast_enabled(_device_of(tensors[0])):
        return tensors
    dtype = tensors[0].dtype
    for each in tensors:
        dtype = dtype if each is None else torch.promote_types(dtype, each.dtype)
    return [None if each is None else each.to(dtype) for each in tensors]


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors as `torch.autocast` would hand them to a product."""
    device = _device_of(tensors[0])
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype, casts = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if each.dtype in casts else each for each in tensors]


class CustomOp:
    """A schema's results are fixed, so each choice of the optional outputs is an op: `attention_lse`."""

    encodings: ClassVar[dict[str, Encoding]] = {}
    """For arguments whose types alone give none."""
    derived: ClassVar[dict[str, Callable[..., Any]]] = {}
    """Arguments of the array call that come from a function of others, which it names as its parameters."""
    cast: ClassVar[Any] = staticmethod(autocast)
    """What `torch.autocast` does to the inputs that follow it."""

    def __init__(
        self,
        declaration: type[WholeOp],
        name: str,
        autocasts: Sequence[str] = (),
        backward: Backward | None = None,
        saves: Saves = None,
        splits: dtensor.Splits | None = None,
        omitted: Sequence[str] = (),
    ) -> None:
        """Only the array call takes `plan` and the `omitted` arguments."""
        self._omitted = ("plan", *omitted)
        self.declaration, self.name, self._autocasts = declaration, name, autocasts
        self._backward, self._saves, self._splits = backward, saves, splits
        self.ops: dict[tuple[str, ...], Any] = {}
        """The ops that are defined, by the `return_<name>` flags that each sets."""
        self._array_function = array_call(declaration)
        call: ArrayCall = vars(self._array_function)["array_call"]
        self._fields = {field.array_name: field for field in call.given}
        self._required = [field for field in call.outputs if field.is_required]
        self._optional = {f"return_{x.array_name}": x for x in call.outputs if not x.is_required}
        self._encodings: dict[str, Encoding] = {}
        self._signature = self._encode_parameters()
        self._defaults = {name: each.default for name, each in self._signature.parameters.items()}
        self._schema = {name: text for x in self._encodings.values() for name, text in x.declared.items()}
        self._decoders = [(name, x.declared, x.decode) for name, x in self._encodings.items() if x.decode]
        if name in _libraries:  # As when a notebook's cell is run again.
            _libraries.pop(name)._destroy()
        self._library = _libraries[name] = torch.library.Library("tvm_tile", "FRAGMENT")

    def function(self) -> Callable[..., Any]:
        """Define the ops. The function has the array call's parameters, as far as a schema can hold them."""
        names: dict[str, Any] = {"_ops": self.variants(), "_autocast": self.cast}
        names["_may_autocast"] = torch._C._is_any_autocast_enabled
        lines = []
        if self._autocasts:
            operands = "".join(f"{name}, " for name in self._autocasts)
            lines.append(f"if _may_autocast(): {operands}= _autocast({operands})")
        for name, encoding in self._encodings.items():
            if encoding.encode is not None:
                names[f"_encode_{name}"] = encoding.encode
                lines.append(f"[{', '.join(encoding.declared)}] = _encode_{name}({name})")
        wanted = "".join(f"bool({flag}), " for flag in self._optional)
        lines.append(f"return _ops[({wanted})]({', '.join(self._schema)})")
        function = make_function(self.name, self._signature, lines, names)
        function.__doc__ = self._array_function.__doc__
        function.__module__ = "tvm_tile.torch"
        return function

    def variants(self) -> dict[tuple[bool, ...], Callable[..., Any]]:
        """The op for each choice of the optional outputs."""
        choices = product((False, True), repeat=len(self._optional))
        ops = {}
        for choice in choices:
            flags = list(compress(self._optional, choice))
            ops[choice] = self.define(self.name + "".join(x.removeprefix("return") for x in flags), flags)
        return ops

    def define(self, name: str, flags: Sequence[str]) -> Any:
        """The op `name`, which sets these `return_<name>` flags."""
        outputs = [*self._required, *(self._optional[flag] for flag in flags)]
        results = ", ".join("Tensor" for _ in outputs)

        def fake(*args: Any) -> Any:
            # One meta tensor among real ones brings a call here, and its result would be real and unwritten.
            devices = {str(each.device) for each in tree_leaves(args) if isinstance(each, Tensor)}
            if len(devices) > 1:
                raise ValueError(f"tvm_tile.{name} needs its tensors on one device, not on {sorted(devices)}")
            tensors = self.empty_results(self._decoded(name, args), outputs)
            return tensors[0] if len(tensors) == 1 else tuple(tensors)

        # `torch.library.custom_op` does the same, at a higher cost for each call.
        schema = f"{name}({', '.join(self._schema.values())}) -> ({results})"
        self._library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
        op = self.ops[tuple(flags)] = getattr(torch.ops.tvm_tile, name).default
        kernel = self._kernel(name, op, flags)
        self._library.impl(name, untraced(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"tvm_tile::{name}", fake, lib=self._library)
        gradient = Gradient(
            name,
            list(self._schema),
            lambda args: self._defaults | self._decoded(name, args),
            [field.array_name for field in self._required],
            {field.array_name: flag in flags for flag, field in self._optional.items()},
            self._backward,
            self._saves,
        )
        above = gradient.kernel(op, kernel, lambda: self.ops[tuple(self._optional)])
        self._library.impl(name, above, "Autograd", with_keyset=True)
        dtensor.register(op, gradient.parameters, gradient.outputs, gradient.decode, self._splits)
        return op

    def _kernel(self, name: str, op: Any, flags: Sequence[str]) -> Callable[..., Any]:
        """The array call, as a function of the schema's arguments."""
        names: dict[str, Any] = {"_run": self._array_function, "_forward_ad": forward_ad}
        names["_refuse"] = partial(no_gradient, name, " in forward mode")
        # PyTorch would drop the tangents without a word.
        lines = ["if _forward_ad._current_level >= 0: _refuse()"]
        for argument, parts, decode in self._decoders:
            names[f"_decode_{argument}"] = decode
            lines.append(f"{argument} = _decode_{argument}({', '.join(parts)})")
        for argument, derive in self.derived.items():
            names[f"_derive_{argument}"] = derive
            given = ", ".join(inspect.signature(derive).parameters)
            lines.append(f"{argument} = _derive_{argument}({given})")
        passed = [f"{each}={each}" for each in (*self._encodings, *self.derived.keys() - self._encodings)]
        lines.append(f"return _run({', '.join([*passed, *(f'{flag}=True' for flag in flags)])})")
        return make_function(name, _signature_of(op), lines, names)

    def empty_results(self, arguments: dict[str, Any], outputs: Sequence[Field]) -> list[Tensor]:
        given = {name: x for name, x in (self._defaults | arguments).items() if name in self._fields}
        values = {self._fields[name].name: _described(self._fields[name], x) for name, x in given.items()}
        call = self.declaration(**values)
        results = call.results()
        first = next(each for each in tree_leaves(given) if isinstance(each, Tensor))

        def empty(name: str) -> Tensor:
            (shape, dtype), order = results[name], call.memory_order(name)
            if order is None:
                return first.new_empty(tuple(shape), dtype=getattr(torch, dtype))
            return torch.empty_permuted(tuple(shape), order, dtype=getattr(torch, dtype), device=first.device)

        return [empty(field.name) for field in outputs]

    def _encode_parameters(self) -> inspect.Signature:
        kept, has_gap = [], False
        for name, parameter in inspect.signature(self._array_function).parameters.items():
            encoding = self.encodings.get(name)
            if encoding is None and name in self._fields and name not in self._omitted:
                encoding = encoding_of(self._fields[name], parameter.default)
                if encoding is None and self._fields[name].role != "function":
                    kind = self._fields[name].type
                    raise TypeError(f"{self.declaration.name}: no custom op can take {name}, a {kind}")
            if encoding is not None:
                self._encodings[name] = encoding
            elif name not in self._optional:
                has_gap = True
                continue
            # After one that is left out, a position would mean something else than in the array call.
            kept.append(parameter.replace(kind=parameter.KEYWORD_ONLY) if has_gap else parameter)
        return inspect.Signature(kept)

    def _decoded(self, name: str, args: Sequence[Any]) -> dict[str, Any]:
        """The array call's arguments. PyTorch leaves out the last ones if they have their defaults."""
        if forward_ad._current_level >= 0:  # PyTorch would drop the tangents without a word.
            no_gradient(name, " in forward mode")
        arguments = dict(zip(self._schema, args, strict=False))
        for argument, parts, decode in self._decoders:
            if next(iter(parts)) in arguments:
                arguments[argument] = decode(*(arguments.pop(part, None) for part in parts))
        return arguments


def custom_op(
    declaration: type[WholeOp],
    *,
    autocast: Sequence[str] = (),
    backward: Backward | None = None,
    saves: Saves = None,
    splits: dtensor.Splits | None = None,
) -> Callable[..., Any]:
    """A declared op as a function of tensors that `torch.compile` and `torch.export` can trace.

    The op "demo.gram" becomes `torch.ops.tvm_tile.demo_gram`. The inputs named in `autocast` follow
    `torch.autocast`, as a product's operands do.

    `backward(call)` returns the gradients of the inputs in `call.needs`, by name. `call` has the arguments,
    each output `y` and its gradient `d_y`. Tensors that `saves` does not name have only a shape and a dtype.
    It names all the inputs by default, and may be a function of the call's arguments.

    `splits(call)` lists the ways in which DTensor may split the op. Each is a dict from a tensor's name to
    its sharded axis, or to "sum" if each device has a term of it. Other tensors are whole on every device.
    """
    array_call(declaration)  # It refuses what is no declaration.
    return CustomOp(
        declaration, declaration.name.replace(".", "_"), autocast, backward, saves, splits
    ).function()


def _signature_of(op: Any) -> inspect.Signature:
    """With the schema's defaults, since PyTorch leaves out the last arguments if they have those."""
    make = inspect.Parameter
    defaults = {
        x.name: x.default_value if x.has_default_value() else make.empty for x in op._schema.arguments
    }
    return inspect.Signature([make(name, make.POSITIONAL_ONLY, default=x) for name, x in defaults.items()])


def _described(field: Field, value: Any) -> Any:
    """An argument as a declaration's `results` takes it."""
    if isinstance(value, Tensor):
        dtype = dtype_name(field.array_name, value.dtype)
        return View(field.array_name, dtype, tuple(value.shape), value.stride())
    if field.is_list and value is not None:
        return tuple(_described(field, each) for each in value)
    return dtype_name(field.name, value) if isinstance(value, torch.dtype) else value
