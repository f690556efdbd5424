"""Keep the channels last from one convolution to the next, since the kernels then read and write whole runs.

Each op that moves is emitted again in the new layout, and its old result becomes a permutation of the new
one. Once chains of permutations are shortened, that remains only where an op that did not move uses it.
"""

from collections.abc import Callable
from typing import Any

from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr

from .dataflow import op_name, writes_in_place
from .match_conv import CONVOLUTIONS, ELEMENTWISE, is_supported
from .tensors import axes_of, dtype_of, is_known, shape_of

_POINTWISE = {*ELEMENTWISE, "where", "greater", "less", "power", "erf", "sqrt", "rsqrt", "nn.softplus"}
_POOLING = "pool_size", "strides", "padding", "dilation", "ceil_mode", "count_include_pad"
_WITH_LAYOUT = {
    "nn.max_pool2d": _POOLING,
    "nn.avg_pool2d": _POOLING,
    "nn.adaptive_avg_pool2d": ("output_size",),
}
"""Ops that take a layout, and their other attributes."""


def with_channels_last(builder: Any, function: Any) -> Any:
    """A function with the same results. Beside a convolution, a batch norm becomes three elementwise ops."""

    def rewritten(block: Any) -> Any:
        values = [each.value for each in block.bindings]
        # An op that writes in place would change only one layout of its tensor.
        is_suited = any(op_name(x) in CONVOLUTIONS for x in values) and not any(map(writes_in_place, values))
        return _Rewriter(builder, block).run() if is_suited else block

    return ir.rewrite(function, relax.DataflowBlock, rewritten)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


class _Rewriter:
    def __init__(self, builder: Any, block: Any) -> None:
        self.builder, self.block = builder, block
        self.bindings: list[Any] = []
        self.values: dict[Expr, Expr] = {}
        self.moved: dict[Expr, Expr] = {}
        """For a tensor with its channels first, the same with them last."""
        self.convolved = self._convolved()
        self.rules: dict[str | None, Callable[[Expr], Expr | None]] = {
            **dict.fromkeys(CONVOLUTIONS, self._convolution),
            **dict.fromkeys(_POINTWISE, self._pointwise),
            **dict.fromkeys(_WITH_LAYOUT, self._pooling),
            "nn.pad": self._pad,
            "concat": self._concat,
        }

    def _convolved(self) -> set[Expr]:
        """The tensors that reach a convolution, through pointwise ops at most."""
        found = set()
        for binding in reversed(self.block.bindings):
            name = op_name(binding.value)
            if name in CONVOLUTIONS:
                found.add(binding.value.args[0])
            elif name in _POINTWISE and binding.var in found:
                found.update(binding.value.args)
        return found

    def run(self) -> Any:
        for binding in self.block.bindings:
            if isinstance(binding, relax.VarBinding) and is_known(binding.var):
                self._bind(binding.var, self._rewritten(binding.var, binding.value))
            else:
                self.values[binding.var] = binding.value
                self.bindings.append(binding)
        return relax.DataflowBlock(self.bindings)

    def _bind(self, var: Expr, value: Expr) -> Expr:
        self.values[var] = self.builder.normalize(value)
        self.bindings.append(relax.VarBinding(var, self.values[var]))
        return var

    def _emit(self, value: Expr) -> Expr:
        value = self.builder.normalize(value)
        return self._bind(relax.DataflowVar("lv", value.ty), value) if isinstance(value, ir.Call) else value

    def _rewritten(self, var: Expr, value: Expr) -> Expr:
        if isinstance(value, relax.TupleGetItem):
            value = self._item(value)
        name, rank = op_name(value), len(shape_of(var))
        if name == "permute_dims" and var in self.convolved and axes_of(value) == _to_first(rank):
            self.moved[var] = value.args[0]
        elif name in ("mean", "sum") and value.args[0] in self.moved:
            return self._reduction(var, value)
        elif name in self.rules and (last := self.rules[name](value)) is not None:
            self.moved[var] = self._emit(last)
        return relax.op.permute_dims(self.moved[var], _to_first(rank)) if var in self.moved else value

    def _last(self, tensor: Expr, rank: int) -> Expr:
        """A tensor that broadcasts to this rank, with the channels last."""
        own = len(shape_of(tensor))
        if own == 0:
            return tensor
        if own == rank and tensor in self.moved:
            return self.moved[tensor]
        if own < rank:
            tensor = self._emit(relax.op.expand_dims(tensor, list(range(rank - own))))
        return self._emit(relax.op.permute_dims(tensor, _to_last(rank)))

    def _convolution(self, call: Expr) -> Expr | None:
        if not is_supported(call):
            return None
        (x, weight), attrs = call.args, call.attrs
        layout = "NWC" if len(shape_of(x)) == 3 else "NHWC"
        if attrs.out_layout != layout[0] + "C" + layout[1:-1]:
            return None
        x = self._emit(relax.op.permute_dims(x, [attrs.data_layout.index(axis) for axis in layout]))
        options = attrs.strides, attrs.padding, attrs.dilation, attrs.groups
        convolve = relax.op.nn.conv1d if layout == "NWC" else relax.op.nn.conv2d
        return convolve(x, weight, *options, layout, attrs.kernel_layout, layout, attrs.out_dtype)

    def _pointwise(self, call: Expr) -> Expr | None:
        tensors = [each for each in call.args if isinstance(each.ty, relax.TensorType)]
        rank = len(shape_of(call))
        if not all(map(is_known, tensors)) or not any(x in self.moved and x.ty.ndim == rank for x in tensors):
            return None
        args = [self._last(x, rank) if isinstance(x.ty, relax.TensorType) else x for x in call.args]
        return ir.Call(call.op, args, call.attrs)

    def _pooling(self, call: Expr) -> Expr | None:
        name, attrs = str(op_name(call)), call.attrs
        if call.args[0] not in self.moved or not attrs.layout == attrs.out_layout == "NCHW":
            return None
        pool = getattr(relax.op.nn, name.removeprefix("nn."))
        options = {each: getattr(attrs, each) for each in _WITH_LAYOUT[name]}
        return pool(self.moved[call.args[0]], **options, layout="NHWC")

    def _pad(self, call: Expr) -> Expr | None:
        if call.args[0] not in self.moved:
            return None
        attrs, axes = call.attrs, _to_last(len(shape_of(call)))
        widths = [attrs.pad_width[2 * axis + end] for axis in axes for end in (0, 1)]
        return relax.op.nn.pad(self.moved[call.args[0]], widths, attrs.pad_mode, attrs.pad_value)

    def _concat(self, call: Expr) -> Expr | None:
        parts, rank = self.values.get(call.args[0], call.args[0]), len(shape_of(call))
        if not isinstance(parts, relax.Tuple) or not all(map(is_known, parts.fields)):
            return None
        if call.attrs.axis is None or not any(each in self.moved for each in parts.fields):
            return None
        axis = _to_first(rank)[call.attrs.axis]
        return relax.op.concat([self._last(each, rank) for each in parts.fields], axis)

    def _reduction(self, var: Expr, call: Expr) -> Expr:
        x, attrs = self.moved[call.args[0]], call.attrs
        rank = len(shape_of(x))
        axes = range(rank) if attrs.axis is None else [int(axis) % rank for axis in attrs.axis]
        reduce = getattr(relax.op, str(op_name(call)))
        last = self._emit(reduce(x, [_to_first(rank)[axis] for axis in axes], keepdims=True))
        if attrs.keepdims:
            self.moved[var] = last
            return relax.op.permute_dims(last, _to_first(rank))
        return relax.op.squeeze(self._emit(relax.op.permute_dims(last, _to_first(rank))), list(axes))

    def _item(self, item: Expr) -> Expr:
        """The last op of a batch norm, if this is its result."""
        whole = self.values.get(item.tuple_value, item.tuple_value)
        is_norm = op_name(whole) == "nn.batch_norm" and item.index == 0 and all(map(is_known, whole.args))
        return self._batch_norm(whole) if is_norm and not whole.attrs.training else item

    def _batch_norm(self, call: Expr) -> Expr:
        (x, weight, bias, mean, variance), attrs = call.args, call.attrs
        dtype, rank, axis = dtype_of(x), len(shape_of(x)), attrs.axis % len(shape_of(x))
        wide = "float64" if dtype == "float64" else "float32"

        def cast(vector: Expr, to: str) -> Expr:
            return vector if dtype_of(vector) == to else self._emit(relax.op.astype(vector, to))

        variance = self._emit(relax.op.add(cast(variance, wide), relax.const(attrs.epsilon, wide)))
        factor = self._emit(relax.op.rsqrt(variance))
        if attrs.scale:
            factor = self._emit(relax.op.multiply(factor, cast(weight, wide)))
        shape = [shape_of(mean)[0] if each == axis else 1 for each in range(rank)]

        def step(apply: Any, tensor: Expr, vector: Expr) -> Expr:
            if isinstance(tensor, ir.Call):
                var = relax.DataflowVar("lv", tensor.ty)
                tensor = self._bind(var, self._rewritten(var, tensor))
            return self.builder.normalize(apply(tensor, self._emit(relax.op.reshape(vector, shape))))

        scaled = step(relax.op.multiply, step(relax.op.subtract, x, mean), cast(factor, dtype))
        return step(relax.op.add, scaled, bias) if attrs.center else scaled
