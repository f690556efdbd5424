"""The functions of `benchmarks.tensorize` are right."""

import pytest

from benchmarks.tensorize.cases import CASES
from benchmarks.tensorize.checks import check
from tvm_tile.runtime import Runner


@pytest.mark.parametrize(
    "name", [name if name == "softmax" else pytest.param(name, marks=pytest.mark.long) for name in CASES]
)
def test_a_case_at_its_small_size(name):
    check(CASES[name], CASES[name].small, "float16", Runner(arch="sm_80"))
