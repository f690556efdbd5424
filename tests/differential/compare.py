"""Run a seed's kernel on an engine, in a process that may die, and say how it went."""

import os
import signal
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from multiprocessing import get_context

import numpy as np
import tvm

from tvm_tile.engines import ENGINES, Unsupported
from tvm_tile.runtime import Runner
from tvm_tile.runtime.call import targets

from .bounds import misses
from .build import build
from .evaluate import Undecided, evaluate
from .generate import generate
from .programs import FLOAT8

FAULTS = ("wrong", "error", "crash")
PATIENCE = 600
"""Seconds after which a run counts as a crash."""


def check(program, expected, engine):
    """The outcome, and for all but "right" its cause."""
    archs = {"mma": "sm_89"} if program.operand in FLOAT8 else {}
    archs |= {"wmma": "sm_75", "simt": "sm_75"} if program.is_old_gpu else {}
    run = Runner(engine, archs.get(engine))
    arrays = {name: each.copy() for name, each in program.arrays.items()}
    try:
        run.module(_compile(build(program, engine), run), *arrays.values())
    except Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        return "error", "".join(traceback.format_exception_only(error))[:1500]
    with np.errstate(all="ignore"):
        for name, values in arrays.items():
            if name not in expected:
                if values.tobytes() != program.arrays[name].tobytes():
                    return "wrong", f"the input {name} has changed"
            elif (wrong := misses(expected[name], values)).any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                low, high = expected[name].low[at], expected[name].high[at]
                return "wrong", f"{name}{list(at)} is {values[at]}, not {low} to {high}; {wrong.sum()} differ"
    return "right", ""


def _compile(function, run):
    """A third of the time would go into checking the arguments and optimising a GPU's host code."""
    target = run.target if run.engine == "cpu" else run.target.with_host({"kind": "llvm", "opt-level": 0})
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        return tvm.tirx.build(function, target)


@lru_cache(maxsize=1)
def _case(seed):
    program = generate(seed)
    return program, evaluate(program)


def _run(seed, engine):
    # The simulator reads PTX, so ptxas need only accept it.
    if targets.gpu_arch() is None:
        os.environ["TVM_CUDA_PTXAS_EXTRA_OPTS"] = "-O0"
    signal.alarm(PATIENCE)
    try:
        program, expected = _case(seed)
        outcome, cause = check(program, expected, engine)
    except Undecided:
        return {"outcome": "undecided", "cause": ""}
    finally:
        signal.alarm(0)
    is_open = np.concatenate([each.open.ravel() for each in expected.values()])
    return {"outcome": outcome, "cause": cause, "elements": is_open.size, "open": int(is_open.sum())}


def results(runs, prepare=None):
    """A record for each (seed, engine). A new process first calls `prepare`."""
    runs = iter(runs)
    while True:
        with ProcessPoolExecutor(1, get_context("spawn"), prepare) as process:
            for seed, engine in runs:
                try:
                    yield {"seed": seed, "engine": engine, **process.submit(_run, seed, engine).result()}
                except BrokenProcessPool:
                    yield {"seed": seed, "engine": engine, "outcome": "crash", "cause": "it died or hung"}
                    break
            else:
                return


def every_engine(seeds):
    return [(seed, engine) for seed in seeds for engine in ENGINES]


def tally(records):
    """For each engine, how often each outcome came."""
    engines = dict.fromkeys(each["engine"] for each in records)
    return {name: Counter(x["outcome"] for x in records if x["engine"] == name) for name in engines}


def open_share(records):
    """The part of all outputs at which any value would have passed."""
    return sum(each.get("open", 0) for each in records) / sum(each.get("elements", 0) for each in records)
