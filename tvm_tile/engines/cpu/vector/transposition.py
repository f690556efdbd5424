"""Transpose a matrix that lies in vector registers."""

from collections.abc import Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr

from .vectors import bind, element_type, halves, lanes_of


def transposed(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """The columns of a matrix whose rows are `vectors`."""
    rows, width = len(vectors), lanes_of(vectors[0])
    if rows == width > 4 and ir.itemsize(element_type(vectors[0])) == 4:
        return _by_quads(code, vectors)
    if width > 1:
        vectors = _interleaved(code, vectors, width)
    if rows == width:
        return vectors
    return [
        tirx.Shuffle(vectors[n // width : -(-(n + rows) // width)], [n % width + m for m in range(rows)])
        for n in range(0, rows * width, rows)
    ]


def _shuffled(code: list[Code], pairs: Sequence[Sequence[Expr]], patterns: Sequence[list[int]]) -> list[Expr]:
    return [bind(code, tirx.Shuffle(list(pair), pattern)) for pair in pairs for pattern in patterns]


def _interleaved(code: list[Code], vectors: list[Expr], span: int) -> list[Expr]:
    """Each round interleaves the first half of the vectors with the second, within each `span` of lanes."""
    width, half = lanes_of(vectors[0]), len(vectors) // 2
    patterns = [
        [
            start + side + n
            for start in range(first, width, span)
            for n in range(span // 2)
            for side in (0, width)
        ]
        for first in (0, span // 2)
    ]
    for _ in range(half.bit_length()):
        vectors = _shuffled(code, list(zip(vectors[:half], vectors[half:], strict=True)), patterns)
    return vectors


def _by_quads(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """x86 has one instruction for a shuffle within each 16 bytes, and one that moves 16 bytes whole."""
    width = len(vectors)
    quads = [_interleaved(code, vectors[n : n + 4], 4) for n in range(0, width, 4)]
    columns = [transposed_quads(code, list(group)) for group in zip(*quads, strict=True)]
    return [columns[n % 4][n // 4] for n in range(width)]


def transposed_quads(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """The columns of a square matrix whose elements are runs of four lanes."""
    width = lanes_of(vectors[0])
    even, odd = ([start + n for start in range(first, 2 * width, 8) for n in range(4)] for first in (0, 4))
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = _shuffled(code, pairs, [even]) + _shuffled(code, pairs, [odd])
    return vectors


def quad_sums(code: list[Code], vectors: list[Expr]) -> Expr:
    """Of four vectors, one in which lane `4 * q + n` is the sum of the qth four lanes of the nth."""
    width = lanes_of(vectors[0])
    even, odd = (
        [side + start + n for start in range(0, width, 4) for side in (0, width) for n in (first, first + 2)]
        for first in (0, 1)
    )
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            bind(code, tirx.Shuffle(list(pair), even) + tirx.Shuffle(list(pair), odd)) for pair in pairs
        ]
    return vectors[0]


def lane_sums(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """Each vector's sum of its lanes. Four at a time share their shuffles and additions."""

    def folded(vector: Expr, lanes: int) -> Expr:
        while lanes_of(vector) > lanes:
            low, high = halves(vector)
            vector = bind(code, low + high)
        return vector

    sums = []
    while len(vectors) >= 4 and lanes_of(vectors[0]) >= 4:
        four, vectors = folded(quad_sums(code, vectors[:4]), 4), vectors[4:]
        sums += [tirx.Shuffle([four], [n]) for n in range(4)]
    return sums + [folded(each, 1) for each in vectors]
