"""Give a random kernel jumps, `while` loops and prints, and have it written with operators and slices."""

import random

from .programs import Node


def vary(program, seed):
    chances = random.Random(f"variations of {seed}")
    program.is_terse = chances.random() < 0.7

    prints = random.Random(f"prints of {seed}")

    def jump(names):
        index = Node("name", "int32", (chances.choice(names),))
        limit = Node("number", "int32", (chances.choice((0, 1, 1, 2)),))
        test = Node(chances.choice(("eq", "gt")), "bool", (index, limit))
        return "jump", test, chances.choice(("break", "continue"))

    def varied(body, counters):
        """`counters` are the variables of the loops around `body`."""
        result = []
        for statement in body:
            if statement[0] == "for":
                _, name, start, stop, _, inner = statement
                inner = varied(inner, [*counters, name])
                is_while = chances.random() < 0.4
                statement = ("while", name, start, stop, inner) if is_while else (*statement[:5], inner)
            elif statement[0] == "if":
                statement = *statement[:2], varied(statement[2], counters), varied(statement[3], counters)
            result.append(statement)
            if statement[0] in ("product", "load") and prints.random() < 0.15:
                result.append(("print", statement[1]))
        for _ in range(chances.choice((0, 1, 1, 2)) if counters else 0):
            result.insert(chances.randint(0, len(result)), jump([*counters, *counters, "b0"]))
        return result

    program.body = varied(program.body, [])
    return program
