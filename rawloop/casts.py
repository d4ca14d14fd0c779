"""A compiler pass that casts all of a layer's weights in one kernel, and all their gradients in another.

Under autocast each fp32 matrix is cast in every micro-batch, and its gradient is cast back. Products lie on both sides
of those casts, so the compiler can fuse them with nothing. With LoRA they would be a quarter of all kernels.
"""

from operator import getitem
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

aten = torch.ops.aten


class BatchCasts(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        casts = graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default)
        # Weights and their gradients have fixed sizes, whereas an activation's depend on the rows.
        casts = [cast for cast in casts if all(isinstance(size, int) for size in cast.meta["val"].shape)]
        weights = [cast for cast in casts if _is_fp32_input(cast.all_input_nodes[0])]
        gradients = [cast for cast in casts if _source(cast).target is aten.mm.default and _is_only_returned(cast)]
        first = next(node for node in graph.nodes if node.op != "placeholder")
        _cast_together(graph, weights, before=first)
        _cast_together(graph, gradients, before=graph.output_node())

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))  # part of the key in the compiler's cache


def _is_fp32_input(node: Node) -> bool:
    return node.op == "placeholder" and node.meta["val"].dtype == torch.float32


def _source(cast: Node) -> Node:
    node = cast.all_input_nodes[0]
    while node.target is aten.permute.default:
        node = node.all_input_nodes[0]
    return node


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" for user in node.users)


def _cast_together(graph: Graph, casts: list[Node], *, before: Node) -> None:
    if len(casts) < 2:
        return

    def add(value: Any, function: Any, *args: Any, **options: Any) -> Node:
        node = graph.call_function(function, args, options)
        node.meta["val"] = value
        return node

    values = [cast.meta["val"] for cast in casts]
    with graph.inserting_before(before):
        blanks = [
            add(one, aten.empty.memory_format, [*one.shape], dtype=one.dtype, device=one.device) for one in values
        ]
        copies = add(values, aten._foreach_copy.default, blanks, [cast.args[0] for cast in casts])
        results = [add(value, getitem, copies, number) for number, value in enumerate(values)]
    for cast, result in zip(casts, results, strict=True):
        cast.replace_all_uses_with(result)
        graph.erase_node(cast)
