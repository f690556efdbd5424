"""One of two gloo processes: `python -m tests.integrations.two_ranks RANK FILE CHECK...`."""

import re
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import tvm_tile as tt
import tvm_tile.torch as ttt
from tests.integrations.tensors import random

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
WHOLE = None


def sharded(ours, reference, inputs, expected, constants=()):
    """`inputs` are shapes with their sharded axes. An `expected` placement must need no communication."""
    mesh = init_device_mesh("cpu", (2,))
    whole = [random(*shape, seed=n).requires_grad_() for n, (shape, _) in enumerate(inputs)]

    def spread(x, axis):
        return distribute_tensor(x.detach(), mesh, [Replicate() if axis is WHOLE else Shard(axis)])

    parts = [spread(x, axis).requires_grad_() for x, (_, axis) in zip(whole, inputs, strict=True)]
    others = [spread(*each) for each in constants]
    with nullcontext() if expected is None else CommDebugMode() as communication:
        result = ours(*parts, *others)
    if expected is not None:
        assert result.placements == (expected,), result.placements
        assert communication.get_total_counts() == 0
    wanted = reference(*whole)
    close(result.full_tensor(), wanted)
    dy = random(*wanted.shape, seed=9)
    gradients = torch.autograd.grad(result.full_tensor(), parts, dy)
    close([each.full_tensor() for each in gradients], list(torch.autograd.grad(wanted, whole, dy)))


def products():
    def ours(x, w, bias, epilogue=None):
        return ttt.matmul(x, w.T, bias, epilogue)

    def rectified(*args):
        return F.linear(*args).relu()

    x, w, bias = (3, 4, 6), (5, 6), (5,)
    sharded(ours, F.linear, [(x, 0), (w, WHOLE), (bias, WHOLE)], Shard(0))
    sharded(ours, F.linear, [(x, WHOLE), (w, 0), (bias, 0)], Shard(2))
    sharded(ours, F.linear, [(x, 2), (w, 1), (bias, WHOLE)], Partial())
    sharded(partial(ours, epilogue="relu"), rectified, [(x, 2), (w, 1), (bias, WHOLE)], None)


def more_products():
    sharded(ttt.matmul, torch.matmul, [((3, 5, 6), 1), ((6, 5), WHOLE)], Shard(1))
    sharded(ttt.matmul, torch.matmul, [((2, 1, 4, 6), WHOLE), ((4, 6, 5), 0)], Shard(1))
    sharded(ttt.matmul, torch.matmul, [((6,), WHOLE), ((3, 6, 5), 2)], Shard(1))
    sharded(
        lambda a, b, scale: ttt.matmul(a, b, epilogue="gelu", scale_b=scale),
        lambda a, b, scale: F.gelu(a @ b * scale),
        [((4, 6), WHOLE), ((6, 5), 1), ((5,), 0)],
        Shard(1),
    )
    weights = tt.quantize(random(40, 24), group=16)
    for rows, columns, expected in (WHOLE, 1, Shard(1)), (0, WHOLE, Shard(0)):
        sharded(
            lambda x, *arrays: ttt.matmul(x, tt.QuantizedWeights(*arrays, 40, 16)),
            lambda x: x @ weights.dequantize(),
            [((5, 40), rows)],
            expected,
            [(weights.packed, columns), (weights.scales, columns)],
        )


def norms():
    for axis, expected in (0, Shard(0)), (1, None):
        inputs = [((5, 6), axis), ((6,), WHOLE)]
        sharded(ttt.rms_norm, lambda x, weight: F.rms_norm(x, (6,), weight, 1e-6), inputs, expected)


def compiled():
    function = torch.compile(ttt.matmul, fullgraph=True, backend="aot_eager")
    sharded(function, torch.matmul, [((3, 4, 6), 0), ((6, 5), WHOLE)], None)


def rows():
    x = (4, 6)
    inputs = [(x, 0), ((6,), WHOLE), ((6,), WHOLE)]
    sharded(ttt.layer_norm, lambda x, *affine: F.layer_norm(x, (6,), *affine), inputs, Shard(0))
    # The calls of each pair differ only in an option, which DTensor's cache must tell apart.
    for axis, expected in (1, Shard(0)), (0, None):
        sharded(partial(ttt.softmax, axis=axis), partial(torch.softmax, dim=axis), [(x, 0)], expected)
        sharded(lambda x: ttt.topk(x, 2, axis)[0], lambda x: x.topk(2, axis)[0], [(x, 0)], expected)
    peers = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "prod": torch.prod}
    for name, peer in (peers | {"logsumexp": torch.logsumexp}).items():
        for axis, expected in (0, Shard(0)), (1, Partial() if name == "sum" else None):
            sharded(partial(ttt.reduce, op=name, axis=axis), partial(peer, dim=axis), [(x, 1)], expected)


def plain_attention(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def heads():
    q, kv = (2, 4, 5, 8), (2, 2, 7, 8)
    sharded(ttt.attention, plain_attention, [(q, 1), (kv, 1), (kv, 1)], Shard(1))
    # Three groups of heads do not split in two without parting some from their keys.
    q, kv = (1, 6, 5, 8), (1, 3, 7, 8)
    sharded(ttt.attention, plain_attention, [(q, 1), (kv, 1), (kv, 1)], None)


def more_attention():
    def masked(q, k, v, mask):
        return ttt.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, kv, mask = (3, 4, 5, 8), (3, 1, 7, 8), (4, 5, 7)
    sharded(masked, plain_attention, [(q, 0), (kv, 0), (kv, 0), (mask, WHOLE)], Shard(0))
    sharded(masked, plain_attention, [(q, 1), (kv, WHOLE), (kv, WHOLE), (mask, 0)], Shard(1))

    def in_halves(q, *halves):
        parts = [ttt.attention(q, each, each, return_lse=True) for each in halves]
        return ttt.merge_attention(*zip(*parts, strict=True))

    def joined(q, *halves):
        return plain_attention(q, torch.cat(halves, 2), torch.cat(halves, 2))

    sharded(in_halves, joined, [(q, 0), (kv, 0), (kv, 0)], Shard(0))


def keys():
    """The manual's function."""
    manual, names = (Path(__file__).parents[2] / "docs/pytorch.md").read_text(), {"ttt": ttt}
    exec(next(each for each in re.findall("```python(.*?)```", manual, re.S) if "DTensor" in each), names)
    q, kv = (2, 4, 5, 8), (2, 2, 7, 8)
    sharded(names["attend_to_sharded_keys"], plain_attention, [(q, WHOLE), (kv, 2), (kv, 2)], None)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = torch.nn.Parameter(random(6)), torch.nn.Parameter(random(5, 6))
        self.bias = torch.nn.Parameter(random(5))

    def forward(self, x):
        return ttt.matmul(ttt.rms_norm(x, self.norm), self.weight.T, self.bias)


def ddp():
    layer, x = Layer(), random(2, 3, 4, 6)
    whole = F.linear(F.rms_norm(x, (6,), layer.norm, 1e-6), layer.weight, layer.bias)
    wanted = torch.autograd.grad(whole.square().mean(), list(layer.parameters()))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(x[dist.get_rank()]).square().mean().backward()
    close([each.grad for each in layer.parameters()], list(wanted))


if __name__ == "__main__":
    rank, path, *checks = sys.argv[1:]
    torch.set_num_threads(1)
    limit = timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{path}", limit, world_size=2, rank=int(rank))
    for name in checks:
        globals()[name]()
    dist.destroy_process_group()
