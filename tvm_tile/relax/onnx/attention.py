"""ONNX's `Attention`. TVM takes it for Microsoft's op of that name."""

import math

from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.attention.plan import USUAL_DIM

from .. import sizes
from ..tensors import dtype_of, shape_of
from . import size_arrays
from .math_ops import constant
from .node import Converter, Node, dtype_name

op = relax.op
_Q, _K, _V, _MASK, _PAST_K, _PAST_V, _LENGTHS = range(7)


def _attention(node: Node) -> list[Expr]:
    q = _heads_first(node, _Q, "q_num_heads")
    new_k, new_v = (_heads_first(node, place, "kv_num_heads") for place in (_K, _V))
    if node.has(_PAST_K) != node.has(_PAST_V) or (node.has(_PAST_K) and node.has(_LENGTHS)):
        raise ValueError("past_key and past_value go together, and without nonpad_kv_seqlen")
    batch, heads, queries, dim = shape_of(q)
    k = _appended(node, _PAST_K, node.with_shape(new_k, [batch, *shape_of(new_k)[1:3], dim]))
    v = _appended(node, _PAST_V, new_v)
    v = node.with_shape(v, [*shape_of(k)[:3], shape_of(v)[3]])
    if not sizes.proves(heads % shape_of(k)[1] == 0):
        raise ValueError(f"{shape_of(k)[1]} heads of keys do not divide {heads} heads of queries")

    left, right = (node.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if node.attributes.get("is_causal"):
        right = 0
    is_whole = (
        not node.wants(3)
        and not node.attributes.get("softcap")
        and dtype_of(q) == dtype_of(v) != "float64"
        and all(sizes.proves(shape_of(each)[3] <= USUAL_DIM) for each in (q, v))
    )
    causal = window = scores = None
    is_aligned = not node.has(_PAST_K) or sizes.equal(shape_of(new_k)[2], queries)
    if is_whole and right == 0 and is_aligned and not node.has(_LENGTHS):
        causal = "BottomRight" if node.has(_PAST_K) else "TopLeft"
        window = None if left < 0 else tirx.IntImm("int32", left + 1)
        left = right = -1
    bias = _bias(node, [batch, heads, queries, shape_of(k)[2]], left, right)

    if is_whole:
        scale = node.attributes.get("scale")
        scale = None if scale is None else tirx.FloatImm("float64", scale)
        out = node.emit(
            op.nn.attention(*(_swapped(node, each) for each in (q, k, v)), bias, scale, causal, window)
        )
    else:
        out, scores = _spelled_out(node, q, k, v, bias)
        out = _swapped(node, out)
    if len(node.shape(_Q)) == 3:
        return [op.reshape(out, [batch, queries, heads * shape_of(v)[3]]), k, v, scores]
    return [_swapped(node, out), k, v, scores]


def _swapped(node: Node, x: Expr) -> Expr:
    return node.emit(op.permute_dims(x, [0, 2, 1, 3]))


def _heads_first(node: Node, place: int, attribute: str) -> Expr:
    if len(node.shape(place)) == 4:
        return node.tensor(place)
    if attribute not in node.attributes:
        raise ValueError(f"inputs of three axes need {attribute}")
    (batch, length, width), heads = node.shape(place), node.attributes[attribute]
    return _swapped(node, node.emit(op.reshape(node.tensor(place), [batch, length, heads, width // heads])))


def _appended(node: Node, place: int, new: Expr) -> Expr:
    if not node.has(place):
        return new
    batch, heads, _, dim = shape_of(new)
    past = node.with_shape(node.tensor(place), [batch, heads, node.shape(place)[2], dim])
    return node.emit(op.concat([past, new], 2))


def _bias(node: Node, shape: list[Expr], left: int, right: int) -> Expr:
    """What is added to the scores, with four axes, or None. A negative `left` or `right` is no bound."""
    dtype, (batch, _, queries, keys) = node.dtype(_Q), shape
    bias, conditions = None, []
    if node.has(_MASK):
        mask = node.tensor(_MASK)
        if dtype_of(mask) == "bool":
            mask = node.emit(op.where(mask, constant(0, dtype), constant(-math.inf, dtype)))
        bias = node.cast(mask, dtype)
        *outer, length = shape_of(bias)
        # A symbolic length is taken for that of the keys, unless the cache may be longer than its contents.
        may_be_short = ir.constant(length) is not None or node.has(_LENGTHS) or sizes.proves(length < keys)
        if may_be_short and not sizes.equal(length, keys):
            rest = op.full([*outer, keys - length], constant(-math.inf, dtype))
            bias = node.emit(op.concat([bias, rest], -1))
        bias = node.broadcastable(node.with_shape(bias, [*outer, keys]), shape)

    key = node.emit(op.arange(keys))
    offset = node.builder.tensor(
        size_arrays.array([node.shape(_PAST_K)[2] if node.has(_PAST_K) else 0], (), "int64")
    )
    if node.has(_LENGTHS):
        lengths = node.emit(op.reshape(node.with_shape(node.tensor(_LENGTHS), [batch]), [batch, 1, 1, 1]))
        conditions.append(op.less(key, lengths))
        offset = op.subtract(lengths, node.builder.tensor(size_arrays.array([queries], (), "int64")))
    ahead = node.emit(op.subtract(key, op.add(op.expand_dims(op.arange(queries), 1), offset)))
    if left >= 0:
        conditions.append(op.greater_equal(ahead, constant(-left, "int64")))
    if right >= 0:
        conditions.append(op.less_equal(ahead, constant(right, "int64")))
    for keeps in conditions:
        bias = node.emit(
            op.where(keeps, constant(0, dtype) if bias is None else bias, constant(-math.inf, dtype))
        )
    if bias is None or len(shape_of(bias)) == 4:
        return bias
    return node.emit(op.expand_dims(bias, list(range(4 - len(shape_of(bias))))))


def _spelled_out(node: Node, q: Expr, k: Expr, v: Expr, bias: Expr) -> tuple[Expr, Expr]:
    """The result, and the scores at the stage that `qk_matmul_output_mode` names."""
    batch, heads, _, dim = shape_of(q)
    precision = dtype_name(node.attributes.get("softmax_precision", 1))
    dtype = "float64" if "float64" in (dtype_of(q), precision) else "float32"

    def repeated(x: Expr) -> Expr:
        _, groups, *rest = shape_of(x)
        if sizes.equal(groups, heads):
            return x
        x = op.broadcast_to(op.expand_dims(x, 2), [batch, groups, heads // groups, *rest])
        return node.emit(op.reshape(x, [batch, heads, *rest]))

    if "scale" not in node.attributes and ir.constant(dim) is None:
        raise NotImplementedError("the heads' size is symbolic, so it needs a scale")
    scale = node.attributes["scale"] if "scale" in node.attributes else int(dim) ** -0.5
    products = op.matmul(q, op.permute_dims(repeated(k), [0, 1, 3, 2]), out_dtype=dtype)
    scaled = capped = node.emit(op.multiply(products, constant(scale, dtype)))
    if node.attributes.get("softcap", 0) > 0:
        cap = constant(node.attributes["softcap"], dtype)
        capped = node.emit(op.multiply(op.tanh(op.divide(scaled, cap)), cap))
    biased = capped if bias is None else node.emit(op.add(capped, node.cast(bias, dtype)))
    weights = node.emit(op.nn.softmax(biased))
    if bias is not None:  # A row that is wholly masked gives zeros.
        is_kept = op.astype(op.greater(bias, constant(-math.inf, dtype_of(bias))), "int32")
        is_masked = op.equal(op.max(is_kept, -1, keepdims=True), constant(0, "int32"))
        weights = node.emit(op.where(is_masked, constant(0, dtype), weights))
    out = node.emit(op.matmul(node.cast(weights, dtype_of(v)), repeated(v), out_dtype=dtype))
    scores = (scaled, capped, biased, weights)[node.attributes.get("qk_matmul_output_mode", 0)]
    return node.cast(out, dtype_of(q)), node.cast(scores, dtype_of(q))


CONVERTERS: dict[str, Converter] = {"Attention": _attention}
