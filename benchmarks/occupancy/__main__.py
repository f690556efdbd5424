"""Print the plans that use an H100 worst: `python -m benchmarks.occupancy`."""

from collections.abc import Iterable
from statistics import median

from tvm_tile.schedules.attention.backward.plan import MOST_WORK
from tvm_tile.schedules.common.waste import TIE

from . import attention, backward, matmul
from .usage import Shape, price_of_the_goals

SHOWN = 5


def show(op: str, shapes: Iterable[Shape]) -> None:
    found = [(shape, shape.usage(shape.default())) for shape in shapes]
    shared = [(shape, usage) for shape, usage in found if usage.busy is not None]
    print(f"\n{op}: {len(shared)} of {len(found)} shapes have enough work to share.")
    for field, sign in (("busy", 1), ("work", -1), ("traffic", -1)):
        print(f"{field}: {sum(field in usage.misses for _, usage in shared)} miss the goal. The worst:")
        for shape, usage in sorted(shared, key=lambda each: sign * getattr(each[1], field))[:SHOWN]:
            print(f"  {getattr(usage, field):.2f}  {shape.name}  {tuple(shape.default())}")

    prices = [price_of_the_goals(shape) for shape, usage in shared if usage.misses]
    known = [each for each in prices if each is not None]
    slower = [each for each in known if each > 1 + TIE]
    print(
        f"Of {len(prices)} shapes that miss, {len(prices) - len(known)} have no plan that meets all three. "
        f"By the cost model, such a plan ties within {TIE:.0%} on {len(known) - len(slower)}, "
        f"and is slower on {len(slower)}, by a median of {median(slower or [1]) - 1:.0%}."
    )


show("matmul", matmul.shapes())
show("attention", attention.shapes())
print(f"\nattention's backward pass: tensor work over the forward's, with a goal of {MOST_WORK}")
for span in backward.SPANS:
    ratios = list(backward.ratios(span))
    print(f"  {f'window of {span}' if span else 'causal'}: {min(ratios):.2f} to {max(ratios):.2f}")
