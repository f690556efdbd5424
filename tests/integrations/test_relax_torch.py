"""Transformer blocks from `torch.export`, with a symbolic length."""

from copy import deepcopy

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
import tvm
from torch import nn
from tvm.relax.frontend import torch as frontend

import tvm_tile as tt
import tvm_tile.torch as ttt
from tests.integrations.machines import kernels, on_cpu
from tests.integrations.tensors import numpy, random
from tests.tolerance import assert_close
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm1, self.norm2 = nn.LayerNorm(64), nn.RMSNorm(64, eps=1e-6)
        self.qkv, self.project = nn.Linear(64, 128), nn.Linear(64, 64, bias=False)
        self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 64)
        for each in (*self.norm1.parameters(), self.norm2.weight):
            nn.init.normal_(each)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).split([64, 32, 32], -1)
        q, k, v = (each.unflatten(-1, (-1, 16)).transpose(1, 2) for each in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.4, enable_gqa=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("length")},))


@torch.no_grad()
def check(run, model, *args):
    wide = [each.double() if each.is_floating_point() else each for each in args]
    (result,) = run(*map(numpy, args))
    assert_close(result, numpy(deepcopy(model).double()(*wide)), numpy(model(*args)))


def test_a_block_on_the_cpu():
    mod = DispatchTileKernels()(from_exported_program(exported(Block(), random(2, 9, 64))))
    assert kernels(mod) == [
        *("tt_layer_norm", "tt_matmul_bias", "tt_attention", "tt_matmul_bias"),
        *("tt_rms_norm", "tt_matmul_bias_gelu", "tt_matmul_bias_residual"),
    ]
    run = on_cpu(mod)
    for length in (1, 9, 131):
        check(run, Block(), random(2, length, 64))


def test_a_block_for_cuda():
    model, x = Block().half(), random(2, 70, 64, dtype=torch.float16)
    mod = DispatchTileKernels()(from_exported_program(exported(model, x)))
    run = tt.sim.load(tvm.compile(mod, tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})))
    check(run, model, x[:, :67])
    assert [each.tensor_core_flops > 0 for each in run.launches] == [0, 1, 1, 1, 0, 1, 1]


@pytest.mark.long
def test_attention_is_found_in_the_pieces_that_tvms_own_importer_makes():
    mod = DispatchTileKernels()(frontend.from_exported_program(exported(Block(), random(2, 9, 64))))
    assert {"tt_attention", "tt_rms_norm", "tt_matmul_bias_gelu"} <= set(kernels(mod))
    check(on_cpu(mod), Block(), random(2, 21, 64))


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_the_other_forms_that_the_importer_keeps():
    def function(x, keeps):
        x = F.scaled_dot_product_attention(x, x, x, keeps)
        return torch.addmm(x[0, :, :1], F.rms_norm(x, (16,))[0], x[1].T, beta=0.5, alpha=2)

    args = random(2, 5, 16), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    mod = from_exported_program(torch.export.export(Call(function), args))
    check(on_cpu(DispatchTileKernels()(mod)), Call(function), *args)


class LastToken(nn.Module):
    def forward(self, x):
        return x[:, -1]


def test_the_last_token_of_a_symbolic_length():
    mod = from_exported_program(exported(LastToken(), random(2, 9, 16)))
    check(on_cpu(mod), LastToken(), random(2, 5, 16))


def test_bfloat16_weights_that_are_not_aligned():
    model, x = nn.Linear(16, 24, dtype=torch.bfloat16), random(2, 9, 16, dtype=torch.bfloat16)
    model.weight = nn.Parameter(random(25, 16, dtype=torch.bfloat16)[1:])
    mod = DispatchTileKernels()(from_exported_program(exported(model, x)))
    assert kernels(mod) == ["tt_matmul_bias"]
    check(on_cpu(mod), model, x)


def test_a_custom_op_is_not_taken_for_pytorchs():
    with pytest.raises(NotImplementedError, match=r"calls tvm_tile\.softmax"):
        from_exported_program(torch.export.export(Call(ttt.softmax), (random(2, 3),)))
