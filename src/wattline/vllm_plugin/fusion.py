"""A pass over vLLM's compiled graph, which moves an RMSNorm or a SwiGLU into the quantized GEMM that alone reads it."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from wattline.vllm_plugin.reasons import say

aten, ours = torch.ops.aten, torch.ops.wattline
_CAST = torch.ops.prims.convert_element_type.default
_PER_TENSOR = -3  # among a GEMM's arguments; that scale needs the whole input first


class FuseInputs(InductorPass):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        for gemm in graph.find_nodes(op="call_function", target=ours.matmul.default):
            x, *layer = gemm.args
            parameters = all(each.op == "placeholder" for each in layer if isinstance(each, fx.Node))
            source = _behind_views(x)
            if source is None or layer[_PER_TENSOR] or not parameters:
                continue
            if _fuse_norm(graph, gemm, source):
                say("An RMSNorm runs inside Wattline's GEMM after it.")
            elif _fuse_swiglu(graph, gemm, source):
                say("A SwiGLU runs inside Wattline's GEMM after it.")

    def uuid(self) -> str:
        return str(self.hash_source(FuseInputs, _fuse_norm, _fuse_swiglu, _silu_input))


def _fuse_norm(graph: fx.Graph, gemm: fx.Node, source: fx.Node) -> bool:
    norm: Any = source.args[0] if source.target is operator.getitem and source.args[1] == 0 else source
    adds = norm.target is torch.ops.vllm_ir.fused_add_rms_norm.default
    if not (adds or norm.target is torch.ops.vllm_ir.rms_norm.default):
        return False
    given = dict(zip((argument.name for argument in norm.target._schema.arguments), norm.args, strict=False))
    given |= norm.kwargs
    x, residual, weight = given["x"], given.get("x_residual"), given.get("weight")
    if weight is None or given.get("variance_size") is not None or _value(weight).dtype != _value(x).dtype:
        return False
    with graph.inserting_before(norm):  # the new residual may be read before the GEMM
        fused = _call(graph, ours.norm_matmul.default, x, residual, weight, given["epsilon"], *gemm.args[1:])
        gemm.replace_all_uses_with(_call(graph, operator.getitem, fused, 0))
        for summed in [user for user in norm.users if adds and user.args[1] == 1]:
            summed.replace_all_uses_with(_call(graph, operator.getitem, fused, 1))
    graph.erase_node(gemm)
    return True


def _fuse_swiglu(graph: fx.Graph, gemm: Any, product: Any) -> bool:
    if product.target is not aten.mul.Tensor or not all(isinstance(each, fx.Node) for each in product.args):
        return False
    gates, values = _silu_input(product.args[0]), product.args[1]
    if gates is None or not (gates.target is values.target is aten.slice.Tensor) or gates.args[0] is not values.args[0]:
        return False
    both, k = gates.args[0], gemm.args[4]
    halves = _is_half(gates, 0, k) and _is_half(values, k, k) and _value(both).shape[-1] == 2 * k
    if not (halves and _value(both).dtype == _value(product).dtype):
        return False
    with graph.inserting_before(gemm):
        gemm.replace_all_uses_with(_call(graph, ours.swiglu_matmul.default, both, *gemm.args[1:]))
    graph.erase_node(gemm)
    return True


def _silu_input(node: Any) -> Any:
    """The x of x / (exp(-x) + 1), or of x * sigmoid(x): PyTorch's releases write it either way."""
    node = _argument(node, _CAST) or node
    if node.target not in (aten.div.Tensor, aten.mul.Tensor):
        return None
    x, factor = node.args
    if node.target is aten.mul.Tensor:
        inner = _argument(factor, aten.sigmoid.default)
    else:
        inner = _argument(_argument(_argument(factor, aten.add.Tensor, 1), aten.exp.default), aten.neg.default)
    return (_argument(x, _CAST) or x) if inner is x else None


def _argument(node: Any, target: object, *others: object) -> Any:
    """The first, if the node calls this target with any `others` given after it."""
    calls = isinstance(node, fx.Node) and node.target is target and node.args[1 : 1 + len(others)] == others
    return node.args[0] if calls else None


def _is_half(part: Any, start: int, width: int) -> bool:
    _, axis, first, *rest = part.args
    return axis in (1, -1) and first == start and len(rest) <= 1 and bool(_value(part).shape[-1] == width)


def _behind_views(x: Any) -> fx.Node | None:
    """What made this matrix, unless something else reads it too."""
    shape = _value(x).shape
    while len(x.users) == 1 and x.target in (aten.view.default, aten.reshape.default):
        x = x.args[0]
    same = _value(x).ndim == 2 and statically_known_true(sym_eq(_value(x).shape, shape))
    return x if same and len(x.users) == 1 else None


def _value(node: Any) -> Any:
    return node.meta["val"]


def _call(graph: fx.Graph, target: Any, *arguments: Any) -> fx.Node:
    """With the shapes that Inductor needs of every node."""
    node, values = graph.call_function(target, arguments), fx.node.map_arg(arguments, _value)
    node.meta["val"] = target(*values)
    return node
