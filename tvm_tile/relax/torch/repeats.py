"""Decompose each distinct call once. PyTorch would trace every layer again, which is most of an import."""

import copy
import operator
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_structure

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
"""TVM's importer drops these."""
_SCOPES = (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast)
_LEAST_REPEATS = 2


def decomposed(program: Any, table: Any) -> Any:
    """`program.run_decompositions(table)`, but with symbolic sizes only noted, and not computed."""
    calls = {node: _signature(node) for node in program.graph.nodes if _is_call(node)}
    samples = {signature: node for node, signature in calls.items()}
    if len(calls) < _LEAST_REPEATS * len(samples) or not all(map(_stands_alone, program.graph.nodes)):
        return program.run_decompositions(table)

    sampled = _sampled(program, list(samples.values())).run_decompositions(table)
    if len(sampled.constants):  # A decomposition has made a weight.
        return program.run_decompositions(table)
    inputs = iter(sampled.graph.find_nodes(op="placeholder")[len(_user_inputs(program)) :])
    outputs = iter(sampled.graph.output_node().args[0])
    pieces = {
        signature: ([next(inputs) for _ in _operands(node)], [next(outputs) for _ in _results(node)])
        for signature, node in samples.items()
    }

    graph, values = Graph(), dict[Node, Any]()
    for node in program.graph.nodes:
        if node in calls:
            params, results = pieces[calls[node]]
            copies = dict(zip(params, map(values.get, _operands(node)), strict=True))
            values[node] = [_copied(graph, each, copies) for each in results]
            if _is_tensor(node):
                (values[node],) = values[node]
        elif node.op in ("placeholder", "output"):
            values[node] = graph.node_copy(node, values.__getitem__)
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif isinstance(node.meta.get("val"), torch.SymInt):
            values[node] = _size(graph, node)
    graph.eliminate_dead_code()
    result = copy.copy(program)
    result._graph_module = GraphModule({}, graph)
    return result


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _results(node: Node) -> list[Any]:
    return list(tree_leaves(node.meta.get("val")))


def _is_call(node: Node) -> bool:
    """Whether it computes tensors."""
    is_op = node.op == "call_function" and node.target is not operator.getitem
    return is_op and all(isinstance(each, torch.Tensor) for each in _results(node))


def _stands_alone(node: Node) -> bool:
    """Whether the node does nothing but give its result, which depends on nothing but its operands."""
    is_used = node.op == "output" or (_is_call(node) and node.target not in _CHECKS)
    if is_used and not all(
        isinstance(x.meta.get("val"), torch.Tensor | torch.SymInt) for x in _operands(node)
    ):
        return False
    if node.op != "call_function" or node.target in (*_CHECKS, aten.detach_.default):
        return True
    if node.target in _SCOPES:
        (body,) = (each for each in node.all_input_nodes if each.op == "get_attr")
        inner = operator.attrgetter(body.target)(node.graph.owning_module).graph.nodes
        return _is_call(node) and all(map(_stands_alone, inner))
    if free_unbacked_symbols(node.meta.get("val")) or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    is_pure = not node.target._schema.is_mutable and node.target is not aten.as_strided.default
    # Batch norm's schema does not say that it updates its statistics.
    is_pure = is_pure and not (node.target is aten.batch_norm.default and node.args[5])
    return is_pure and (_is_call(node) or isinstance(node.meta.get("val"), torch.SymInt))


def _operands(node: Node) -> list[Node]:
    """With any repeats."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [each for each in found if each.op != "get_attr"]


def _signature(node: Node) -> tuple[Any, str]:
    def described(operand: Node) -> Any:
        value = operand.meta.get("val")
        if _is_tensor(operand):
            return value.dtype, value.shape, value.stride()
        return operand.name if operand.op == "get_attr" else (type(value), value)

    return node.target, repr(map_arg((node.args, node.kwargs), described))


def _user_inputs(program: Any) -> list[Node]:
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _sampled(program: Any, nodes: list[Node]) -> Any:
    """A program that makes each of the calls on inputs of its own. Its first inputs define the symbols."""
    graph, inputs = Graph(), list[Node]()
    for operand in (*_user_inputs(program), *(each for node in nodes for each in _operands(node))):
        value = operand.meta["val"]
        if _is_tensor(operand):
            with value.fake_mode:
                value = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device=value.device
                )
        inputs.append(graph.placeholder(f"input{len(inputs)}"))
        inputs[-1].meta["val"] = value
    unused, outputs = iter(inputs[len(_user_inputs(program)) :]), []
    for node in nodes:
        call = graph.node_copy(
            node, lambda each: graph.node_copy(each) if each.op == "get_attr" else next(unused)
        )
        if node.target is aten.detach_.default:
            call.target = aten.detach.default
        for place, value in enumerate(_results(node)):
            outputs.append(call if _is_tensor(node) else graph.call_function(operator.getitem, (call, place)))
            outputs[-1].meta["val"] = value
    graph.output(tuple(outputs))

    def argument(node: Node) -> Any:
        return (signatures.TensorArgument if _is_tensor(node) else signatures.SymIntArgument)(node.name)

    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(signatures.InputKind.USER_INPUT, argument(each), None) for each in inputs],
        [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument(each), None) for each in outputs],
    )
    call = ModuleCallSignature([], [], tree_structure((tuple(inputs), {})), tree_structure(tuple(outputs)))
    root = GraphModule(program.graph_module, graph)
    return ExportedProgram(root, graph, signature, {}, program.range_constraints, [ModuleCallEntry("", call)])


def _copied(graph: Graph, node: Node, copies: dict[Node, Any]) -> Node:
    """A copy of `node` and of all that it needs, back to the nodes in `copies`."""
    if node not in copies:
        if isinstance(node.meta.get("val"), torch.SymInt):
            copies[node] = _size(graph, node)
        else:
            copies[node] = graph.node_copy(node, lambda each: _copied(graph, each, copies))
    return copies[node]


def _size(graph: Graph, node: Node) -> Node:
    """The importer reads a size from its `val`, so it needs no operands."""
    size = graph.call_function(aten.sym_size.int)
    size.meta["val"] = node.meta["val"]
    return size
