"""Check each case, time it, and print its row."""

import re
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnxruntime
import psutil
import torch
import tvm

from . import roofline
from .cases import PEERS, Case
from .suites import Suite
from .timing import fastest

WORST = 5


def print_machine(threads: int, avx2: bool) -> None:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    print(f"{cpu}{' held to AVX2' if avx2 else ''}, threads: {threads}. Times in ms.")
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}.")
    if threads > 1 and psutil.cpu_percent(interval=0.5) > 20:
        print("This machine is busy, and the times will mislead. With --threads 1 they mislead less.")
    print(f"Peak: {roofline.peak_flops(threads) / 1e9:.0f} GFLOP/s in float32.")


def _values(result: Any) -> Any:
    if isinstance(result, tuple):
        return np.stack([_values(each) for each in result])
    return result.double().numpy() if isinstance(result, torch.Tensor) else np.asarray(result, np.float64)


def _check(name: str, case: Case) -> None:
    """A guard against timing the wrong thing. The tests hold results to a far tighter bound."""
    ours = _values(case.ours())
    for peer, call in case.peers.items():
        theirs = _values(call())
        if not np.abs(ours - theirs).max() <= np.abs(theirs).max() * case.tolerance:
            raise AssertionError(f"{name}: our result differs from that of {peer}")


def _share(case: Case, seconds: float, threads: int) -> str:
    """How near a time is to the tighter of the machine's two limits."""
    of_peak = case.flops / seconds / roofline.peak_flops(threads)
    of_bandwidth = case.size / seconds / roofline.bandwidth(threads, case.size) if of_peak < 0.7 else 0
    return f"{of_peak:.0%} of peak" if of_peak > of_bandwidth else f"{of_bandwidth:.0%} of bandwidth"


def _measure(name: str, case: Case, rounds: int, threads: int) -> tuple[float, str]:
    """The fastest peer's time over ours, and the table's row."""
    times = fastest({"ours": case.ours, **case.peers}, rounds, threads)
    ratio = min(times[peer] for peer in case.peers) / times["ours"]
    cells = [f"{times[library] * 1e3:.3g}" if library in times else "" for library in ("ours", *PEERS)]
    return ratio, f"| {' | '.join([name, *cells])} | {ratio:.2f}x | {_share(case, times['ours'], threads)} |"


def _verdict(what: str, ratio: float, goal: float | None) -> str:
    if goal is None:
        return f"{what} {ratio:.2f}x."
    return f"{what} {ratio:.2f}x: the goal of {goal}x is {'met' if ratio >= goal else 'missed'}."


def print_suite(title: str, suite: Suite, pattern: str, rounds: int, threads: int) -> list[float]:
    """Print every row of a fixed suite, or the worst rows of a sweep, and give each case's ratio."""
    names = [name for name in suite.names if re.search(pattern, name)]
    if not names:
        return []
    is_sweep, measured = suite.seed is not None, []
    if is_sweep:
        title += f", seed {suite.seed}: the worst {min(WORST, len(names))} of {len(names)}"
    print(f"\n| {title} | ours | {' | '.join(PEERS)} | fastest peer / ours | our share |\n|{'---|' * 7}")
    for name in names:
        case = suite.make(name)
        _check(name, case)
        if rounds:
            measured.append(_measure(name, case, rounds, threads))
            if not is_sweep:
                print(measured[-1][1], flush=True)
    if not measured:
        print(f"\nThe results of {len(names)} cases agree.")
        return []
    if is_sweep:
        print("\n".join(row for _, row in sorted(measured)[:WORST]))
    ratios = [ratio for ratio, _ in measured]
    mean = _verdict("Geometric mean", geometric_mean(ratios), suite.goal)
    print(f"\n{mean} {_verdict('Least', min(ratios), suite.floor)}", flush=True)
    return ratios


def print_summary(ratios: Mapping[str, Sequence[float]], suites: Mapping[str, Suite]) -> None:
    print(f"\n| suite | goal | fastest peer / ours: geometric mean (least) |\n|{'---|' * 3}")
    for title, found in ratios.items():
        goal, floor = suites[title].goal, suites[title].floor
        wanted = f"{goal} ({floor})" if floor else goal or ""
        print(f"| {title} | {wanted} | {geometric_mean(found):.2f} ({min(found):.2f}) |")
