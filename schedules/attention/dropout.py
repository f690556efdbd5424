"""Which weights dropout keeps: a hash of the seed and the position, the same for every plan and pass."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.tile.integers import define_integers

from .problem import Problem

GOLDEN = 0x9E3779B9
"""2^32 over the golden ratio, whose multiples lie far apart."""


def _spread(x: Expr) -> Expr:
    """A bijection of 32 bits, each of which changes the high bits of the result. This is MurmurHash3's."""
    x = (x ^ (x >> ir.u32(16))) * ir.u32(0x85EBCA6B)
    return (x ^ (x >> ir.u32(13))) * ir.u32(0xC2B2AE35)


def _mixed(x: Expr) -> Expr:
    x = _spread(x)
    return x ^ (x >> ir.u32(16))


def _word(x: Expr, name: str) -> Expr:
    return tt.scalar(define_integers(_mixed(x)), name)


def gain(probability: float) -> float:
    """What the weights that are kept are multiplied by."""
    return 1 / (1 - probability) if probability < 1 else 0.0


class Dropout:
    """A row and a key each get a word, which a tile computes once, and a weight mixes those two."""

    def __init__(self, problem: Problem, sequence: Expr) -> None:
        """Make it inside `tt.grid`."""
        assert problem.seed is not None
        seed = ir.i64(problem.seed[0])
        low = _word(ir.u32(seed) + ir.u32(GOLDEN), "low")
        high = _word(ir.u32(seed >> 32) ^ low, "high")
        self._of_rows = _word(high + ir.u32(sequence), "row_seed")
        self._of_keys = _word(low + self._of_rows, "key_seed")
        self._least = min(round(problem.call.dropout * 2**32), 2**32 - 1)

    def keeps(self, head: Expr, query: Expr, key: Expr) -> Expr:
        step = ir.u32(head) * ir.u32(GOLDEN)
        row = _mixed(self._of_rows + step + ir.u32(query))
        column = _mixed((self._of_keys ^ step) + ir.u32(key) * ir.u32(GOLDEN))
        # TVM would take it that the products never wrap.
        return define_integers(_spread(row ^ column)) >= tirx.const(self._least, "uint32")
