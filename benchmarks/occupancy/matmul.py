"""The models' linear layers in bfloat16, `x @ w.T`: plain, with a bias, and with int4 weights."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from tvm_tile.schedules.matmul.cost import Problem, divide, microseconds
from tvm_tile.schedules.matmul_plan import MatmulPlan, card_for, plan_matmul, ranked_plans

from .models import MODELS, TOKENS
from .usage import H100, SMS, Usage, is_worth_sharing

_KINDS = {"": (False, 0), " with a bias": (True, 0), " in int4": (False, 4)}
_SMALLEST_TILE = {"wgmma": (64, 16), "mma": (16, 16)}


class Layer(NamedTuple):
    name: str
    problem: Problem

    def _sizes(self) -> dict[str, int]:
        sizes = {name: x for name, x in self.problem._asdict().items() if name != "itemsize"}
        return sizes | {"depth_last": True}

    def default(self) -> MatmulPlan:
        return plan_matmul(H100, "bfloat16", None, **self._sizes())  # type: ignore[arg-type]

    def alternatives(self) -> Iterator[MatmulPlan]:
        """Each of the planner's tiles: whole, split and with stream-K."""
        for plan in ranked_plans(H100, "bfloat16", None, **self._sizes()):  # type: ignore[arg-type]
            yield plan
            yield from (plan._replace(fill=plan.fill or SMS, stream=each) for each in (False, True))

    def microseconds(self, plan: MatmulPlan) -> float:
        card = card_for(plan, "bfloat16", self.problem.weight_bits, str(H100.arch), SMS)
        return microseconds(plan, self.problem, card)

    def usage(self, plan: MatmulPlan) -> Usage:
        problem = self.problem
        m, n, k = problem.m, problem.n, problem.k
        moved = 2 * m * (k + n) + n * k * (problem.weight_bits or 16) / 8
        rows, columns = problem.sides(plan)
        tiles, steps, _, longest, partial_sums = divide(plan, problem, SMS)
        least_rows, least_columns = _SMALLEST_TILE[plan.engine]
        forced = ceil(rows / least_rows) * least_rows * ceil(columns / least_columns) * least_columns
        busy = tiles * steps / (SMS * longest) if is_worth_sharing(2 * m * n * k, moved) else None
        return Usage(busy, tiles * plan.rows * plan.columns / forced, 1 + 8 * partial_sums / moved)


def shapes() -> Iterator[Layer]:
    for model, sizes in MODELS.items():
        for layer, (n, k) in sizes.layers().items():
            for m in TOKENS:
                for kind, (fused, bits) in _KINDS.items():
                    yield Layer(f"{model} {layer} {m}x{n}x{k}{kind}", Problem(1, m, n, k, 2, bits, fused))
