"""Fit the rates of matmul's cost model to runs on an H100: `python -m benchmarks.gpu.fit results.json...`."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tvm_tile.schedules.matmul.cost import RATES, Card, EngineRates, Problem, Rates, microseconds
from tvm_tile.schedules.matmul_plan import MatmulPlan, card_for

from ..occupancy.usage import H100, SMS

_ENGINES = ("wgmma", "mma")
_STIFFNESS = 0.02
"""How strongly a rate keeps its present value, which is all that holds one that no timing bears on."""


class Timing(NamedTuple):
    plan: MatmulPlan
    problem: Problem
    card: Card
    microseconds: float

    def predicted(self, rates: Rates) -> float:
        return microseconds(self.plan, self.problem, self.card, rates)


def read(path: Path) -> list[list[Timing]]:
    """The timings of each layer."""
    layers = []
    for row in json.loads(path.read_text())["plans"]:
        m, n, k, bits, fused = (row["sizes"][name] for name in ("m", "n", "k", "bits", "fused"))
        timings = []
        for fields, seconds in row.get("plans", []):
            plan = MatmulPlan(*(tuple(each) if isinstance(each, list) else each for each in fields))
            card = card_for(plan, "bfloat16", bits, str(H100.arch), SMS)
            timings.append(Timing(plan, Problem(1, m, n, k, 2, bits, fused), card, seconds * 1e6))
        if timings:
            layers.append(timings)
    return layers


def fit(layers: list[list[Timing]]) -> Rates:
    """The rates with the least relative error. A layer's fastest plans count the most."""

    def rates(logarithms: Any) -> Rates:
        values, size = np.exp(logarithms).tolist(), len(EngineRates._fields)
        engines = {name: EngineRates(*values[n * size :][:size]) for n, name in enumerate(_ENGINES)}
        return Rates(engines, *values[len(_ENGINES) * size :])

    def residuals(logarithms: Any) -> list[float]:
        tried, errors = rates(logarithms), []
        for timings in layers:
            fastest = min(each.microseconds for each in timings)
            errors += [_error(each, tried) * (fastest / each.microseconds) ** 2 for each in timings]
        return [*errors, *(_STIFFNESS * (logarithms - start))]

    start = np.log([*(rate for name in _ENGINES for rate in RATES.engines[name]), *RATES[1:]])
    return rates(least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=25).x)


def _error(timing: Timing, rates: Rates) -> float:
    return float(np.log(timing.predicted(rates) / timing.microseconds))


def describe(layers: list[list[Timing]], rates: Rates) -> str:
    error = np.median([abs(_error(each, rates)) for timings in layers for each in timings])
    losses = []
    for timings in layers:
        chosen = min(timings, key=lambda each: each.predicted(rates))
        losses.append(chosen.microseconds / min(each.microseconds for each in timings) - 1)
    return f"The median error is {error:.1%}. Its choices lose {np.mean(losses):.1%} to the fastest plans."


if __name__ == "__main__":
    timed = [layer for name in sys.argv[1:] for layer in read(Path(name))]
    fitted = fit(timed)
    print(f"Now: {describe(timed, RATES)}\nFitted: {describe(timed, fitted)}\n{fitted}")
