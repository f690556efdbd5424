"""The models' linear layers in bfloat16: plain, with a bias, and with int4 weights."""

from collections.abc import Iterator
from math import ceil

from tvm_tile.schedules.matmul_plan import LEAST_STEPS, MatmulPlan, plan_matmul

from .models import MODELS, TOKENS
from .usage import H100, SMS, Usage, is_worth_sharing

_KINDS = {"": (False, 0), " with a bias": (True, 0), " in int4": (False, 4)}
_SMALLEST_TILE = {"wgmma": (64, 16), "mma": (16, 16)}


def usages() -> Iterator[Usage]:
    for model, sizes in MODELS.items():
        for layer, (n, k) in sizes.layers().items():
            for m in TOKENS:
                for kind, (fused, bits) in _KINDS.items():
                    plan = plan_matmul(H100, "bfloat16", None, 1, m, n, k, fused=fused, weight_bits=bits)
                    yield usage(f"{model} {layer} {m}x{n}x{k}{kind}", plan, m, n, k, bits)


def usage(name: str, plan: MatmulPlan, m: int, n: int, k: int, weight_bits: int = 0) -> Usage:
    moved = 2 * m * (k + n) + n * k * (weight_bits or 16) / 8
    if weight_bits:  # The kernel computes the transpose.
        m, n = n, m
    rows, columns = plan.cluster_shape
    tiles, steps = ceil(m / rows) * ceil(n / columns) * plan.cluster, ceil(k / plan.depth)
    if plan.stream:
        left_over = tiles % plan.fill
        run = max(ceil(left_over * steps / plan.fill), min(LEAST_STEPS, steps))
        workers = ceil(left_over * steps / run)
        longest = (tiles - left_over) // SMS * steps + ceil(workers / SMS) * run
        partial_sums = (workers + left_over) * plan.rows * plan.columns
    else:
        parts = max(1, min(plan.fill // tiles, steps // LEAST_STEPS))
        longest = ceil(tiles * parts / SMS) * ceil(steps / parts)
        partial_sums = parts * m * n if plan.fill else 0
    least_rows, least_columns = _SMALLEST_TILE[plan.engine]
    forced = ceil(m / least_rows) * least_rows * ceil(n / least_columns) * least_columns
    busy = tiles * steps / (SMS * longest) if is_worth_sharing(2 * m * n * k, moved) else None
    return Usage(name, plan, busy, tiles * plan.rows * plan.columns / forced, 1 + 8 * partial_sums / moved)
