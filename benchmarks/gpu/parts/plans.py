"""Time matmul's likeliest plans on layers of open models, drawn afresh in each run."""

import random
from collections.abc import Iterator
from itertools import islice

from tvm_tile.runtime import Runner
from tvm_tile.schedules.matmul_plan import MatmulPlan, ranked_plans
from tvm_tile.tuning.workers import Failure, Worker, in_parallel

from ...occupancy.models import MODELS
from .. import plan_timing
from ..measure import SIMULATED_ARCH
from ..plan_timing import Layer
from ..report import SKIPPED
from ..session import Session

_LAYERS, _PLANS = 200, 10
_MOST_FLOPS, _MOST_WEIGHTS = 2e11, 3e8  # Larger layers are slow to time, and all take the same plan.


def run(session: Session) -> None:
    if session.is_rehearsal:
        layers, count = [Layer(8, 64, 256, bits=4), Layer(24, 64, 128, fused=True)], 1
    else:
        layers, count = list(dict.fromkeys(islice(_random_layers(), _LAYERS))), _PLANS
    layers = [each for each in layers if session.wants(f"plans of {each}")]
    rows = session.rows("plans", [{"name": f"plans of {x}", "sizes": x._asdict()} for x in layers])
    if session.on_stand_in and not session.simulate:
        for row in rows:
            row["status"] = f"{SKIPPED}: the stand-in does not serve PyTorch"
        return
    target = Runner(arch=SIMULATED_ARCH if session.simulate else None).target
    plans = {
        x: ranked_plans(target, "bfloat16", None, 1, x.m, x.n, x.k, "full", x.fused, x.bits)[:count]
        for x in layers
    }

    def warm(worker: Worker, kernel: tuple[Layer, MatmulPlan]) -> None:
        try:
            session.call(worker, plan_timing.warm, session.device, *kernel)
        except Failure:
            return  # It fails again when it is measured, and that row says why.

    kernels = {(plan, x.bits, x.fused): (x, plan) for x in layers for plan in plans[x]}
    list(in_parallel(session.workers, warm, list(kernels.values())))
    for layer, row in zip(layers, rows, strict=True):
        try:
            found = session.call(session.workers[0], plan_timing.measure, session.device, layer, plans[layer])
        except Failure as failure:
            session.finish(row, session.failure(failure))
        else:
            session.finish(row, **found)


def _random_layers() -> Iterator[Layer]:
    """From 2 to 8192 tokens, evenly in their logarithm. A quarter have int4 weights."""
    weights = [(n, k) for model in MODELS.values() for n, k in model.layers().values() if n % 8 == 0]
    while True:
        (n, k), m = random.choice(weights), round(2 ** random.uniform(1, 13))
        if 2 * m * n * k <= _MOST_FLOPS and n * k <= _MOST_WEIGHTS:
            bits = random.choice((0, 0, 0, 4))
            yield Layer(m, n, k, bits, fused=not bits and m > 1000 and random.random() < 0.5)
