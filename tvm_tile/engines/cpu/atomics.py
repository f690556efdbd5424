"""Merge a vector into an array atomically, one lane at a time."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.swaps import merge_by_swaps
from tvm_tile.ir import Code, Expr
from tvm_tile.tile.merging import MERGES, Combine

from . import llvm
from .vector import accesses
from .vector.narrow_floats import decode
from .vector.operators import as_type
from .vector.vectorizer import Vectorizer


def store_or_merge(lanes: Vectorizer, element: Expr, stored: Expr, combine: Combine | None) -> Code:
    """`stored` is a vector of values as their array holds them."""
    if combine is None:
        return accesses.store(lanes, element, stored)
    dtype, flat = ir.dtype_of(element), lanes.memory.array(element.source)
    bits = f"uint{8 * ir.itemsize(dtype)}"

    def merge_lane(offset: Expr, value: Expr) -> Code:
        address = tirx.address_of(flat[offset])

        def merge(new: Expr, old: Expr) -> Code:
            out, operands = Vectorizer(lanes.memory), (as_type(ir.dtype_of(flat), old), value)
            if combine == "add" and "int" in dtype:
                return ir.assign(new, as_type(bits, llvm.wrapping("add", *operands)))
            names = ir.Var("old", dtype), ir.Var("value", dtype)
            out.known = {name: decode(out, dtype, each) for name, each in zip(names, operands, strict=True)}
            result = out.stored(MERGES[combine](*names))
            return out.code, ir.assign(new, as_type(bits, result))

        return merge_by_swaps(
            bits,
            read=lambda old: ir.assign(old, llvm.read_atomically(bits, address)),
            merge=merge,
            swap=lambda found, old, new: ir.assign(found, llvm.compare_and_swap(address, old, new)),
        )

    return accesses.each_lane(lanes, element, stored, merge_lane)
