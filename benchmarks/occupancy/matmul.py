"""The models' linear layers in bfloat16: plain, with a bias, and with int4 weights."""

from collections.abc import Iterator
from math import ceil

from tvm_tile.schedules.matmul.cost import Problem, divide
from tvm_tile.schedules.matmul_plan import MatmulPlan, plan_matmul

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
    problem = Problem(1, m, n, k, 2, weight_bits)
    rows, columns = problem.sides(plan)
    tiles, steps, _, longest, partial_sums = divide(plan, problem, SMS)
    least_rows, least_columns = _SMALLEST_TILE[plan.engine]
    forced = ceil(rows / least_rows) * least_rows * ceil(columns / least_columns) * least_columns
    busy = tiles * steps / (SMS * longest) if is_worth_sharing(2 * m * n * k, moved) else None
    return Usage(name, plan, busy, tiles * plan.rows * plan.columns / forced, 1 + 8 * partial_sums / moved)
