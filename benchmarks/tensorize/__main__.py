"""python -m benchmarks.tensorize [--only REGEX] [--metaschedule] [--no-checks]"""

import argparse
import re
import sys
import time
from functools import partial
from typing import Any

import tvm
from tvm import tirx

import tvm_tile as tt
from benchmarks.cpu.timing import fastest
from tvm_tile import thread_pool
from tvm_tile.runtime import Runner

from .cases import CASES, Case
from .checks import check, inputs_for

THREADS = thread_pool.size()
OVER_STOCK, OVER_METASCHEDULE, TRIALS = 20, 2, 64


def _least_time(tensors: list[Any], module: Any) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.03):
        start = time.perf_counter()
        module(*tensors)
        times.append(time.perf_counter() - start)
    return min(times)


def times_of(case: Case, with_metaschedule: bool) -> dict[str, float]:
    func, target = case.make(case.large, "float32"), Runner("cpu").target
    tensors = [tvm.runtime.tensor(each) for each in inputs_for(func)]
    modules = {
        "ours": tirx.build(tt.tensorize(func, target), target=target),
        "stock": tirx.build(func, target=target),
    }
    if with_metaschedule:
        from .metaschedule import best_of  # Its imports take most of a minute.

        with_cores = tvm.target.Target({**target.export(), "num-cores": THREADS})
        modules["metaschedule"] = best_of(func, with_cores, TRIALS, partial(_least_time, tensors))
    calls = {name: partial(module, *tensors) for name, module in modules.items() if module is not None}
    return fastest(calls, 3, THREADS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    parser.add_argument("--metaschedule", action="store_true", help=f"run {TRIALS} of its trials for each")
    parser.add_argument("--no-checks", action="store_true", help="only time")
    args = parser.parse_args()
    print(f"{tvm.target.codegen.llvm_get_system_cpu()}, {THREADS} threads. Times in ms; * misses its goal.")
    print(f"{'':30}{'tensorize':>10}{'stock':>10}{'ratio':>8}{'MetaSchedule':>14}{'ratio':>8}")
    misses = 0
    for name, case in CASES.items():
        if not re.search(args.only, name):
            continue
        if not args.no_checks:
            check(case, case.large, "float32", Runner("cpu"))
            for arch in ("sm_80", "sm_90a"):
                check(case, case.small, "float16", Runner(arch=arch, simulate=True))
        times = times_of(case, args.metaschedule)
        line = f"{name:30}{times['ours'] * 1e3:10.2f}"
        for peer, goal, width in ("stock", OVER_STOCK, 10), ("metaschedule", OVER_METASCHEDULE, 14):
            if peer in times:
                ratio = times[peer] / times["ours"]
                misses += ratio < goal
                line += f"{times[peer] * 1e3:{width}.2f}{ratio:7.1f}{'*' if ratio < goal else ' '}"
        print(line, flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
