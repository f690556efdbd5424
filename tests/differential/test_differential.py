"""Random kernels give NumPy's results on every engine. `python -m tests.differential` tries more."""

import pytest

from tests.differential import planted
from tests.differential.compare import FAULTS, every_engine, open_share, results
from tests.differential.generate import generate
from tvm_tile.engines import ENGINES


def must_run(program, engine):
    """Whether a kernel is surely within the limits that the manual gives for an engine."""
    if engine == "cpu" or "warps" in program.options:
        return engine == "cpu"
    halves = ["float16"] if engine == "wmma" and program.is_old_gpu else ["float16", "bfloat16"]
    return engine == "simt" or (program.operand in halves and (engine != "wgmma" or program.rows % 64 == 0))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.long)], ids=str)
def test_random_kernels(seeds):
    records = list(results(every_engine(seeds)))
    assert [each for each in records if each["outcome"] in FAULTS] == []
    # Neither refusing kernels nor leaving their results open can pass.
    assert [
        x for x in records if x["outcome"] != "right" and must_run(generate(x["seed"]), x["engine"])
    ] == []
    assert all(any(must_run(generate(seed), engine) for seed in seeds) for engine in ENGINES)
    assert open_share(records) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("bug, outcome", [(planted.forget_rounding, "wrong"), (planted.die, "crash")])
def test_a_planted_bug_is_found(bug, outcome):
    assert any(each["outcome"] == outcome for each in results([(seed, "cpu") for seed in range(100)], bug))
