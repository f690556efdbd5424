"""The tile primitives as ops: their signatures, what they refuse, and the blocks that they mean.

A tile is a buffer whose scope names its role. A value is an expression for one element, at the
coordinates `T.tt.row()` and `T.tt.column()`.
"""

from functools import partial
from typing import Any, Literal

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import Arguments, CallEffectKind, OpDef, arguments, call, op_attr

from .blocks import block, load_block, product_block, shape_of
from .effects import refuse_effects
from .keys import EXPAND, STEP, TRUSTED, Expand, StepKind
from .merging import MERGED
from .numbers import check_functions
from .parts import Part

Precision = Literal["full", "tf32", "int8"]
"""What an engine may round to: float32 operands to tf32, or what multiplies packed weights to int8."""
OPERANDS = ("Query", "Key", "Value")
MATRICES = ("Tile", "BounceTile")
VECTORS = ("RowWise", "ColumnWise")
"""By the axis of a matrix that each runs along."""
READ_ONLY = (*OPERANDS, "Staged")
ROLES = (*READ_ONLY, *MATRICES, *VECTORS)
LARGEST_CLUSTER = 8
"""The most blocks in a cluster that every GPU with clusters can run."""


def scope_for(role: str) -> str:
    return f"local.{role}"


def role_of(buffer: Buffer) -> str | None:
    """The class of tile that a buffer is, if it is one."""
    role = str(buffer.scope()).removeprefix("local.")
    return role if role in ROLES else None


def spans_of(role: str, rank: int) -> tuple[int, ...]:
    """The axes of a step of `rank` that a tile's own run along, where it is read at the step's position."""
    return {"RowWise": (0,), "ColumnWise": (rank - 1,)}.get(role, (0, 1))


def pure(name: str, doc: str) -> OpDef:
    return OpDef(name, doc).set_attr(op_attr.TCallEffectKind, CallEffectKind.PURE).set_attr(TRUSTED, True)


def primitive(name: str, doc: str, step: StepKind, expand: Expand) -> OpDef:
    """A built-in primitive. Its block only applies its arguments, which the kernel's guards have seen."""
    return OpDef(name, doc).set_attr(STEP, step).set_attr(EXPAND, expand).set_attr(TRUSTED, True)


def emit(op: Any, *args: Any, **options: Any) -> None:
    """Add a call of `op` to the function being built."""
    require_builder()
    ir.builder.evaluate(call(op, *args, **options))


def require_builder() -> None:
    if not ir.IRBuilder.is_in_scope():
        raise RuntimeError("tile primitives are used inside a @T.prim_func")


ROW = pure("tt.row", "The row of the element that a value describes.").returns("int32").op()
COLUMN = pure("tt.column", "The column of the element that a value describes.").returns("int32").op()


def coordinates(rank: int) -> tuple[Expr, ...]:
    return (call(ROW), call(COLUMN))[:rank]


def at(value: Expr, *position: Expr) -> Expr:
    """A value at the given coordinates."""
    for op, coordinate in zip((ROW, COLUMN), position, strict=False):
        value = ir.replace_calls(value, op, partial(lambda new, _: new, coordinate))
    return value


def moved_to(value: Expr, *position: Expr) -> Expr:
    """A value at coordinates that may themselves use `tt.row` and `tt.column`."""
    stand_ins = [ir.Var(name, "int32") for name in "ij"[: len(position)]]
    return ir.substitute(at(value, *stand_ins), dict(zip(stand_ins, map(ir.i32, position), strict=True)))


FILLED = (
    pure("tt.filled", "One value everywhere, with no memory behind it.")
    .arg("value")
    .set_attr(op_attr.FLowerIntrinsic("default"), lambda call: call.args[0])
    .op()
)

INSIDE = (
    pure("tt.inside", "Whether an element of a window lies within its array.")
    .arg("row")
    .arg("rows")
    .arg("column")
    .arg("columns")
    .returns("bool")
    .set_attr(
        op_attr.FLowerIntrinsic("default"),
        lambda call: tirx.all(call.args[0] < call.args[1], call.args[2] < call.args[3]),
    )
    .op()
)

STRIDED = (
    pure("tt.strided", "An element of a window on an array, or `fill` past the array's edge.")
    .arg("element")
    .arg("inside", dtype="bool")
    .arg("fill")
    .set_attr(
        op_attr.FLowerIntrinsic("default"),
        lambda call: tirx.if_then_else(call.args[1], call.args[0], call.args[2]),
    )
    .op()
)

VIEW = (
    pure("tt.view", "An element of a view of `rows` by `columns`. Other threads may hold it.")
    .arg("element")
    .option("rows", int)
    .option("columns", int)
    .set_attr(op_attr.FLowerIntrinsic("default"), lambda call: call.args[0])
    .op()
)


def require_role(name: str, buffer: Buffer, *roles: str) -> None:
    if role_of(buffer) not in roles:
        found = f"a {role_of(buffer)}" if role_of(buffer) else "an ordinary buffer"
        raise TypeError(f"{name} must be a {' or a '.join(roles)}, not {found}")


def check_value(tile: Buffer, value: Expr) -> None:
    """A thread holds only its own elements, so a value reads tiles and views only where it is written."""
    check_functions(value)
    refuse_effects(value)
    shape = shape_of(tile)

    def checked_view(view: Expr) -> Expr:
        args = arguments(view)
        if (args.rows, args.columns) != shape:
            own = f"the {role_of(tile)}'s shape {shape}"
            raise ValueError(f"a view of shape {args.rows, args.columns} does not match {own}")
        part = Part.read_by(args.element, coordinates(2))
        if part is None or not part.fits(shape):
            raise ValueError("a view can be read only at [i, j], the element being computed")
        return call(FILLED, ir.cast(ir.dtype_of(view), 0))

    for element in ir.collect(ir.replace_calls(value, VIEW, checked_view), ir.Load):
        role = role_of(element.source)
        if role is None or role == "Staged":
            continue
        other = shape_of(element.source)
        if role in OPERANDS:
            raise TypeError(f"a {role} is only an operand of a product; load a Tile to read elements")
        if {role, role_of(tile)} == set(VECTORS):
            raise TypeError(f"a {role_of(tile)} cannot read a {role}, which other threads hold; load it anew")
        axes = spans_of(role, len(shape))
        if other != tuple(shape[axis] for axis in axes if axis < len(shape)):
            raise ValueError(f"a {role} of shape {other} does not match the {role_of(tile)}'s shape {shape}")
        if not all(map(ir.is_call, element.indices, ((ROW, COLUMN)[axis] for axis in axes))):
            position = {"RowWise": "[i]", "ColumnWise": "[j]"}.get(role, "[i, j]")
            raise ValueError(f"a {role} can be read only at {position}, the element being computed")


def _check_load(roles: tuple[str, ...], args: Arguments) -> None:
    if role_of(args.tile) in set(READ_ONLY) - set(roles):
        raise TypeError(f"a {role_of(args.tile)} is read-only; make a new one from another source")
    require_role("tile", args.tile, *roles)
    check_value(args.tile, args.value)


def _loader(name: str, doc: str, *roles: str) -> Any:
    step: StepKind = "copy" if roles[0] in READ_ONLY else "map"
    return (
        primitive(name, doc, step, lambda args: load_block(args.tile, partial(at, args.value)))
        .arg("tile", "buffer")
        .arg("value")
        .validate(partial(_check_load, roles))
        .op()
    )


DECLARE = {
    "Tile": _loader("tt.tile", "Make a read-write matrix in registers.", "Tile"),
    "BounceTile": _loader("tt.bounce_tile", "Make a matrix in registers, as `tt.tile` does.", "BounceTile"),
    "RowWise": _loader("tt.row_wise", "Make one value for each row.", "RowWise"),
    "ColumnWise": _loader("tt.column_wise", "Make one value for each column.", "ColumnWise"),
    "Query": _loader("tt.query", "Make a product's left operand.", "Query"),
    "Key": _loader("tt.key", "Make a right operand that acts as its transpose.", "Key"),
    "Value": _loader("tt.value", "Make a product's right operand.", "Value"),
    "Staged": _loader("tt.staged", "Make a matrix that is loaded ahead and read anywhere.", "Staged"),
}
LOAD = _loader("tt.load", "Give every element of a tile a new value.", *MATRICES, *VECTORS)


def _check_store(args: Arguments) -> None:
    require_role("tile", args.tile, *MATRICES, *VECTORS)
    if not ir.is_call(args.target, STRIDED):
        raise TypeError("target must be a Strided window")
    refuse_effects(args.target)
    element = args.target.args[0]
    if ir.is_call(args.value, MERGED) and ir.mentions(args.value, element.source):
        raise ValueError("a store with combine= cannot read the array that it merges into")
    for load in ir.collect(args.value, ir.Load):
        pairs = zip(load.indices, element.indices, strict=False)
        if load.source.same_as(element.source) and not all(ir.proves(ir.i32(a) == b) for a, b in pairs):
            raise ValueError(
                "a store's function reads other elements of the array that it writes; load a tile first"
            )
    check_value(args.tile, args.value)


def _store_block(args: Arguments) -> Stmt:
    def step(*position: Expr) -> Stmt:
        element, inside, _ = at(args.target, *position).args
        return ir.when(inside, ir.assign(element, at(args.value, *position)))

    return block("store", shape_of(args.tile), step)


STORE = (
    primitive("tt.store", "Write a value, laid out like `tile`, through a window.", "store", _store_block)
    .arg("tile", "buffer")
    .arg("target")
    .arg("value")
    .validate(_check_store)
    .op()
)


def accumulator_dtype(dtype: str) -> str:
    """The type in which products of `dtype` are summed."""
    return dtype if dtype in ("float64", "int64") else "float32" if "float" in dtype else "int32"


def depth_of(product: Arguments) -> int:
    """How many terms each element of a product sums."""
    return int(product.depth or shape_of(product.a)[0 if product.transpose_a else 1])


def _check_product(args: Arguments) -> None:
    if (args.a_origin, args.b_origin, args.depth) != (None, None, None):
        raise ValueError("a_origin, b_origin and depth are an engine's to set; make an operand of a view")
    require_role("the accumulator", args.c, *MATRICES)
    require_role("the left operand", args.a, "Query")
    require_role("the right operand", args.b, "Key", "Value")
    left = shape_of(args.a)[::-1] if args.transpose_a else shape_of(args.a)
    right = shape_of(args.b)[::-1] if args.transpose_b else shape_of(args.b)
    if left[1] != right[0] or (left[0], right[1]) != shape_of(args.c):
        raise ValueError(f"the shapes do not match: {shape_of(args.c)} += {left} @ {right}")
    a, b, c = map(ir.dtype_of, (args.a, args.b, args.c))
    if a != b and not (a.startswith("float8") and b.startswith("float8")):
        raise TypeError(
            f"the operands must have one dtype, not {a} and {b}; cast one, as in Query(x, dtype={b!r})"
        )
    if c != accumulator_dtype(a):
        raise TypeError(f"the accumulator of a {a} product must be {accumulator_dtype(a)}, not {c}")


PRODUCT = (
    primitive("tt.product", "c += a @ b", "product", lambda args: product_block(**vars(args)))
    .arg("c", "buffer")
    .arg("a", "buffer")
    .arg("b", "buffer")
    .option("transpose_a", bool)
    .option("transpose_b", bool)
    .option("a_origin", tuple[int, int] | None, default=None)
    .option("b_origin", tuple[int, int] | None, default=None)
    .option("depth", int | None, default=None)
    .validate(_check_product)
    .op()
)


PRINT_ELEMENT = (
    OpDef("tt.print_element", "Print one element of a tile.")
    .arg("value")
    .option("label", str)
    .returns("void")
    .op()
)


def _print_block(args: Arguments) -> Stmt:
    def step(*position: Expr) -> Stmt:
        line = call(PRINT_ELEMENT, args.tile[position], args.label)
        return tirx.IfThenElse(at(args.where, *position), tirx.Evaluate(line), None)

    return block("print", shape_of(args.tile), step)


PRINT = (
    primitive("tt.print", "Print a tile's elements, where a condition holds.", "print", _print_block)
    .arg("tile", "buffer")
    .arg("where", dtype="bool")
    .option("label", str)
    .validate(lambda args: check_value(args.tile, args.where))
    .op()
)


def check_counts(args: Arguments) -> None:
    for name, value in vars(args).items():
        counts = value if isinstance(value, tuple) else (value,)
        if any(type(count) is int and count < 1 for count in counts):
            raise ValueError(f"{name} must be at least 1, not {value}")


LAUNCH = (
    OpDef("tt.launch", "Make the loops that follow a kernel, with one block for each iteration.")
    .option("axes", int)
    .option("name", str)
    .option("engine", str | None)
    .option("warps", tuple[int, int] | None)
    .option("lanes", Literal["split_rows", "contiguous", "interleaved"])
    .option("blocks", int | None)
    .option("cluster", Literal[1, 2])
    .option("precision", Precision)
    .option("trusted", bool)
    .option("pingpong", bool, default=False)
    .option("stmatrix", bool, default=True)
    .option("run_ahead", bool, default=True)
    .option("unpack_ahead", bool, default=False)
    .option("launch_dependents", bool, default=True)
    .validate(check_counts)
    .op()
)

PIPELINE = (
    OpDef("tt.pipeline", "Load the operands of the loop that follows ahead of their use.")
    .option("stages", int)
    .validate(check_counts)
    .op()
)


EDGE = (
    pure("tt.edge", "Whether an iteration lies outside a loop's interior, from `start` to `stop`.")
    .arg("index", dtype="int32")
    .arg("start", dtype="int32")
    .arg("stop", dtype="int32")
    .returns("bool")
    .set_attr(
        op_attr.FLowerIntrinsic("default"),
        lambda call: tirx.any(call.args[0] < call.args[1], call.args[0] >= call.args[2]),
    )
    .op()
)
