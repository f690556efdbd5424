"""Convolutions through the Relax pass: what joins their kernels, and that the results are PyTorch's."""

import numpy as np
import pytest
import torch
import tvm
from torch import nn
from tvm.relax import op

import tvm_tile as tt
from tests.integrations.machines import kernels, on_cpu
from tests.integrations.test_relax import N, arrays, module
from tests.references.conv import conv
from tests.tolerance import assert_close
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program
from tvm_tile.runtime import Runner


class TinyResNet(nn.Module):
    def __init__(self):
        super().__init__()

        def layer(*args, **options):
            return nn.Sequential(nn.Conv2d(*args, bias=False, **options), nn.BatchNorm2d(args[1]))

        self.stem = nn.Sequential(layer(3, 8, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch, self.shortcut = layer(8, 72, 3, 2, 1), layer(8, 72, 1, 2)

    def forward(self, x):
        x = self.stem(x)
        return (self.branch(x) + self.shortcut(x)).relu().mean((2, 3))


class Mobile(nn.Module):
    """Its ops take each of the ways in which a tensor keeps its channels last, or gives that up."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Sequential(
            nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(6, 6, 4, groups=6), nn.Hardswish()
        )
        self.grouped = nn.Conv2d(12, 4, (1, 2), dilation=2, groups=2)

    def forward(self, x):
        y = self.depthwise(x)
        y = torch.cat([y * y.mean((2, 3), keepdim=True), nn.functional.avg_pool2d(y, 3, 1, 1)], 1)
        z = self.grouped(nn.functional.pad(y, (1, 0, 0, 0), value=2.0))
        return z.sigmoid().flatten(2).transpose(1, 2), z, y.sum(2)


def imported(model, x):
    torch.manual_seed(0)
    with torch.no_grad():
        for each in (*model.parameters(), *model.buffers()):
            if each.ndim == 1:
                each.uniform_(0.5, 1.5)
    return from_exported_program(torch.export.export(model.eval(), (x,)))


def assert_same(results, model, x):
    with torch.no_grad():
        expected = model(x)
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        torch.testing.assert_close(torch.from_numpy(result), wanted)


def convolutions(mod):
    return [name for name in kernels(mod) if "conv" in name]


@pytest.mark.parametrize("engine", ["cpu", "simt"])
def test_a_resnet_keeps_its_channels_last_and_fuses_its_norms(engine):
    model, x = TinyResNet(), torch.randn(1, 3, 19, 22)
    mod = DispatchTileKernels(engine)(imported(model, x))
    norm = "tt_conv2d_subtract_multiply_add"
    assert convolutions(mod) == [f"{norm}_relu", norm, f"{norm}_relu"]
    if engine == "cpu":
        assert_same(on_cpu(mod)(x.numpy()), model, x)
    else:
        executable = tvm.compile(mod, Runner("wgmma", simulate=True).target)
        assert_same(tt.sim.load(executable)["main"](x.numpy()), model, x)


def test_ops_between_convolutions_follow_their_layout():
    model, x = Mobile(), torch.randn(2, 6, 5, 7)
    mod = DispatchTileKernels("cpu")(imported(model, x))
    assert convolutions(mod) == ["tt_conv2d_add_clip_multiply_divide", "tt_conv2d_add"]
    assert_same(on_cpu(mod)(x.numpy()), model, x)


def test_half_weights_with_a_bias_and_a_pooling_far_larger_than_its_image():
    class Pooled(nn.Conv2d):
        def forward(self, x):
            return nn.functional.avg_pool2d(super().forward(x), 1280, ceil_mode=True)

    model, x = Pooled(4, 8, 1, groups=2, dtype=torch.float16), torch.randn(1, 4, 5, 3).half()
    assert_same(on_cpu(DispatchTileKernels("cpu")(imported(model, x)))(x.numpy()), model, x)


def test_other_layouts_with_symbolic_sizes_and_a_wider_result():
    def function(x, w, scale):
        y = op.nn.conv1d(
            x, w, 2, (3, 0), groups=2, data_layout="WNC", kernel_layout="WIO", out_dtype="float32"
        )
        return op.multiply(y, op.astype(scale, "float32"))

    shapes = (N, 2, 6), (3, 3, 4), (4,)
    mod = DispatchTileKernels()(module(function, *shapes, dtype="float16"))
    assert convolutions(mod) == ["tt_conv1d_multiply"]
    run = on_cpu(mod)
    for n in (1, 38):
        x, w, scale = arrays(shapes, "float16", n=n)
        padded = np.pad(x.transpose(1, 2, 0), [(0, 0), (0, 0), (3, 0)])
        exact, rounded = (
            conv(padded, w.T, dtype, stride=2, groups=2).transpose(2, 0, 1) * scale
            for dtype in (np.float64, np.float32)
        )
        assert_close(run(x, w, scale), exact, rounded)
