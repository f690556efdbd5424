"""Print the plans that use an H100 worst: `python -m benchmarks.occupancy`."""

from . import attention, matmul

SHOWN = 5

for op, sweep in {"matmul": matmul, "attention": attention}.items():
    usages = list(sweep.usages())
    for field, sign in (("busy", 1), ("work", -1), ("traffic", -1)):
        counted = [each for each in usages if getattr(each, field) is not None]
        missed = sum(field in each.misses for each in counted)
        print(f"\n{op}, {field}: {missed} of {len(counted)} plans miss the goal. The worst:")
        for each in sorted(counted, key=lambda each: sign * getattr(each, field))[:SHOWN]:
            print(f"  {getattr(each, field):.2f}  {each.name}  {tuple(each.plan)}")
