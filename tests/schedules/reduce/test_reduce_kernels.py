"""What the default plans of the reductions compile to."""

import re

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tvm_tile.runtime import trace

HOPPER = {"kind": "cuda", "arch": "sm_90a"}


def array(*shape, dtype="float16"):
    return np.empty(shape, dtype)


CALLS = {
    "sum of rows": lambda: (tt.reduce, array(4096, 8192), "sum", 1),
    "sum of columns": lambda: (tt.reduce, array(256, 65536, dtype="float32"), "sum", 0),
    "softmax of the widest rows": lambda: (tt.softmax, array(8, 262144, dtype="float32"), -1),
    "softmax of columns": lambda: (tt.softmax, array(512, 512), 0),
    "layer_norm of the widest rows": lambda: (tt.layer_norm, array(8, 131072), *[array(131072)] * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_spills_and_several_wide_loads_in_flight(name):
    (function,) = trace(HOPPER, *CALLS[name]())
    (kernel,) = tt.report(tvm.build(function, target=HOPPER)).kernels
    assert kernel.spill_bytes == kernel.stack_bytes == 0
    # One result for each row is too little to store as a vector.
    accesses = re.findall(r"LDG\S*" if name == "sum of rows" else r"(?:LDG|STG)\S*", kernel.sass)
    assert accesses and all(".128" in each for each in accesses)
    assert "LDG" * 4 in "".join(re.findall("LDG|FADD|FMNMX", kernel.sass))
