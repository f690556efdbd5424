"""A program's inputs, weights, state and outputs."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils._sympy.numbers import int_oo
from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from ..sizes import LARGEST
from . import repeats, state, whole_ops
from .decompositions import DECOMPOSITIONS
from .importer import Importer

aten = torch.ops.aten


def from_exported_program(
    program: torch.export.ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: dict[str, Any] | None = None,
) -> Any:
    """`tvm.relax.frontend.torch.from_exported_program`, keeping what `DispatchTileKernels` looks for.

    `main` updates in place the inputs that the program writes to. The buffers that it writes to follow the
    inputs as parameters, and `main.attrs["state"]` names them.
    """
    program, importer = _decomposed(program), Importer()
    converters = {each.__name__: whole_ops.convert for each in whole_ops.CONVERTERS} | (
        custom_convert_map or {}
    )
    importer.update_convert_map(converters)
    nodes = list(program.graph.nodes)
    ops = {node.target.__name__: node.target for node in nodes if node.op == "call_function"}
    if unknown := sorted(str(op) for name, op in ops.items() if name not in importer.convert_map):
        raise NotImplementedError(f"TVM cannot import {', '.join(unknown)}")

    signature = _Signature(program, importer)
    attrs = signature.attributes(keep_params_as_input)
    builder = importer.block_builder = relax.BlockBuilder()
    is_pure = not importer._has_assert_async(program.graph_module)
    is_dataflow = is_pure and not importer._has_cond_op(nodes)
    bind = builder.emit_output if is_dataflow else builder.emit
    with builder.function(
        "main", list(signature.params.values()), attrs, pure=is_pure and not signature.writes
    ):
        with builder.dataflow() if is_dataflow else nullcontext():
            params = {node.name: var for node, var in signature.params.items()}
            values = importer._translate_fx_graph(program.graph_module, nodes, params, set(converters))
            written, results = (
                list(map(bind, values[: len(signature.writes)])),
                values[len(signature.writes) :],
            )
            if no_bind_return_tuple:
                result = list(map(bind, results))
            else:
                result = bind(
                    results[0] if unwrap_unit_return_tuple and len(results) == 1 else relax.Tuple(results)
                )
        signature.write_back(builder, written)
        builder.emit_func_output(result)
    _check_sizes_first(importer)
    return relax.transform.BindParams("main", signature.weights(keep_params_as_input))(builder.get())


def _decomposed(program: Any) -> Any:
    for node in program.graph.nodes:
        # TVM goes by an op's last name, and would take ours for PyTorch's.
        if getattr(node.target, "namespace", None) == "tvm_tile":
            raise NotImplementedError(
                f"the program calls {node.target}. Export it with PyTorch's own ops, which the pass finds"
            )
    table = torch.export.default_decompositions()
    for each in (*whole_ops.CONVERTERS, aten.silu.default, aten.index_copy.default):
        if each in table:
            table.pop(each)
    table.update(DECOMPOSITIONS)
    return repeats.decomposed(program, table)


class _Signature:
    def __init__(self, program: Any, importer: Importer) -> None:
        self._program, self._importer = program, importer
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        specs = {placeholders[spec.arg.name]: spec for spec in program.graph_signature.input_specs}
        by_target = {spec.target or node.name: node for node, spec in specs.items()}
        self._outputs = program.graph.output_node().args[0]
        self.writes = {
            by_target[spec.target]: value
            for spec, value in zip(program.graph_signature.output_specs, self._outputs, strict=True)
            if spec.kind.name.endswith("MUTATION")
        }
        """The last value of each input or buffer that the program writes to. These are its first outputs."""
        importer.homes |= {node: node for node in self.writes}

        inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        held = {node: spec for node, spec in specs.items() if node not in inputs}
        self._state = {node: spec for node, spec in held.items() if node in self.writes}
        self._weights = {node: spec for node, spec in held.items() if node not in self.writes}
        self.params = {node: self._param(node) for node in (*inputs, *self._state, *self._weights)}

    def _param(self, node: Any) -> Expr:
        value, symbols = node.meta.get("val"), self._importer.symbols
        if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
            var = symbols.declare(value)
            symbols.assume(tirx.all(var >= 0, var <= LARGEST), f"{node.name} must be from 0 to {LARGEST}")
            return var
        if not isinstance(value, torch.Tensor):
            raise NotImplementedError(
                f"the input {node.name} is fixed at {value!r}. Leave it out, or mark an integer as dynamic"
            )
        dtype = self._importer._convert_data_type(value.dtype)
        return relax.Var(node.name, relax.TensorType(list(map(symbols.declare, value.shape)), dtype))

    def _weight(self, spec: Any) -> Any:
        program = self._program
        tensor = (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target]
        # TVM takes bfloat16 only if it is dense and aligned, which weights mapped from a file are not.
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        return self._importer._convert_pytorch_tensor_to_tvm(tensor)

    def weights(self, keeps_params: bool) -> dict[Expr, Any]:
        """The constants to bind."""
        return {
            self.params[node]: self._weight(spec)
            for node, spec in self._weights.items()
            if not keeps_params or spec.kind is not InputKind.PARAMETER
        }

    def attributes(self, keeps_params: bool) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        if self._state:
            attrs["state"] = [spec.target for spec in self._state.values()]
        if keeps_params:
            attrs["num_input"] = len(self.params) - len(self._weights)
            attrs["params"] = [
                self._weight(x) for x in self._weights.values() if x.kind is InputKind.PARAMETER
            ]
        ranges = {
            name: each
            for name, each in self._program.range_constraints.items()
            if name in self._importer.symbols.variables
        }
        if bounds := {
            name.name: int(each.upper) for name, each in ranges.items() if each.upper is not int_oo
        }:
            attrs["tir_var_upper_bound"] = bounds
        return attrs

    def write_back(self, builder: Any, values: list[Expr]) -> None:
        homes = self._importer.homes
        for (home, last), value in zip(self.writes.items(), values, strict=True):
            if homes.get(last) is home:  # It is there already. This use keeps the write from being dropped.
                builder.emit(ir.Call(relax.ExternFunc("vm.builtin.copy"), [value], ty_args=[value.ty]))
            elif any(homes.get(state.origin(each)) is home for each in self._outputs if each is not last):
                raise NotImplementedError(f"the program writes to {home.name}, and also gives its old value")
            else:
                builder.emit(state.overwrite(builder, self.params[home], value))


def _check_sizes_first(importer: Importer) -> None:
    builder = importer.block_builder
    if (check := importer.symbols.check(builder)) is not None:
        name = builder.get().get_global_var("main")
        main, check = builder.get()[name], builder.normalize(check)
        first = relax.BindingBlock([relax.VarBinding(relax.Var("_", check.ty), check)])
        body = builder.normalize(relax.SeqExpr([first, *main.body.blocks], main.body.body))
        builder.update_func(name, relax.Function(main.params, body, main.ret_ty, False, main.attrs))
