"""Hold a tensorized function to what stock TVM computes for the same case in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

import tvm_tile as tt
from tests.tolerance import assert_close
from tvm_tile.runtime import Runner

from .cases import Case, Shapes


def inputs_for(func: Any) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)

    def array(shape: list[int], dtype: str) -> NDArray[Any]:
        values = random.standard_normal(shape) if "float" in dtype else random.integers(-128, 128, shape)
        return values.astype(dtype)

    return [array([*map(int, param.shape)], str(param.dtype)) for param in func.params]


def _stock_result(func: Any, arrays: Sequence[NDArray[Any]]) -> Any:
    tensors = [tvm.runtime.tensor(x.astype(str(p.dtype))) for x, p in zip(arrays, func.params, strict=True)]
    module = tirx.build(func, target=Runner("cpu").target)
    module(*tensors)
    return tensors[-1].numpy()


def check(case: Case, shapes: Shapes, dtype: str, run: Runner) -> None:
    func = case.make(shapes, dtype)
    arrays = inputs_for(func)
    exact = case.exact(*arrays[:-1]) if case.exact else _stock_result(case.make(shapes, "float64"), arrays)
    plain = _stock_result(func, arrays)
    run.build(tt.tensorize(func, run.target))(*arrays)
    assert_close(arrays[-1], exact, plain)
