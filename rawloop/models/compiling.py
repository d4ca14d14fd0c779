"""Compile a layer as one graph that serves rows of any lengths.

Flash attention is one operator already. Attention in groups, which serves fp32, capped scores, T5's bias and very large
heads, has other groups in every micro-batch. So here it becomes an operator too, which the compiler does not look into.
"""

import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from rawloop.attention import RowLayout, Segments, attend_in_groups
from rawloop.compiler import call_compiled
from rawloop.packing import to_device


def compile_forward(block: nn.Module, mixers: Set[nn.Module] = frozenset()) -> None:
    """The block's hooks, such as FSDP's, stay outside the graph. A forward that the user has put in stays as it is.

    A mixer loops over a row's chunks, so each length would need a graph of its own. Only the parts beside it get one.
    """
    if mixers.isdisjoint(block.modules()):
        vars(block).setdefault("forward", partial(_compiled_or_eager, block))
    elif block not in mixers:
        for part in block.children():
            if any(True for _ in part.parameters()):
                compile_forward(part, mixers)


def _compiled_or_eager(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Compile training, and the evaluation of flat rows. Generation and a filler's one token are not worth it."""
    forward = type(block).forward  # looked up now, because FSDP changes the block's class
    is_training, hidden = torch.is_grad_enabled(), args[0] if args else kwargs.get("hidden_states")
    is_filler = isinstance(hidden, Tensor) and hidden.shape[:-1].numel() < 2
    has_cache = any(isinstance(one, Cache) for one in (*args, *kwargs.values()))  # each layer would need its own graph
    if is_filler or has_cache or not (is_training or isinstance(kwargs.get("row_layout"), RowLayout)):
        return forward(block, *args, **kwargs)
    name = f"{type(block).__name__} {'with' if is_training else 'without'} gradients"
    with _collecting_outputs():
        return call_compiled(name, (type(block), is_training), _call, forward, block, args, kwargs)


def _call(forward: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


@contextmanager
def _collecting_outputs() -> Iterator[None]:
    """Let the hooks that collect a vision tower's hidden states, or a router's logits, be compiled with a layer.

    transformers hands them their lists in a context variable, which the compiler cannot read. It has another way, but
    takes it only when the whole model is compiled. The lists start empty, so that all layers share one graph.
    """
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    if getattr(collector, "compiling", True) or collector is None:
        yield
        return
    collected = collector.get() or {}
    inner: dict[str, list[Any]] = {key: [] for key in collected if "hidden_states" not in key}
    collector.global_var, collector.compiling = collected | inner, True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = None, False
    for key, outputs in inner.items():
        collected[key] += outputs


def attend_as_one_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    layout: RowLayout,
    dtype: torch.dtype,
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None,
    softcap: float | None,
    has_sinks: bool,
) -> Tensor:
    """As `attend_in_groups`. The backward pass computes the attention again, with the same dropout."""
    inputs = [tensor.to(dtype) for tensor in (query, key, value, bias) if tensor is not None]
    seed = torch.randint(2**31, (), device="cpu") if dropout else None
    return torch.ops.rawloop.attend(
        inputs, layout.lengths, layout.key_index, seed, causal, scale, dropout, window, softcap, has_sinks
    )


@lru_cache(maxsize=3)  # an encoder's, a decoder's and the one between them, whose masks all layers share
def _layout_of(lengths: tuple[int, ...], device: torch.device) -> RowLayout:
    """Positions count back from each row's end, which is where its queries and its keys line up."""
    sides = []
    for counts in torch.tensor(lengths).view(2, -1):
        rows = torch.repeat_interleave(counts)
        positions = torch.arange(len(rows)) - counts.cumsum(0)[rows]
        sides.append(Segments(counts.tolist(), to_device(rows, device), to_device(positions, device)))
    return RowLayout(sides[0], sides[1])


@contextmanager
def _attention(query: Tensor, lengths: Tensor, key_index: Tensor, seed: Tensor | None, *options: Any) -> Iterator[Any]:
    """Yield the attention as a function of its inputs alone."""
    device, (causal, _, _, window, *_) = query.device, options
    layout = _layout_of(tuple(lengths.tolist()), device)
    layout.group_masks(causal, window, query.dtype)  # they are kept, so they must not be made inside `vjp`

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(key_index) > key.shape[2]:  # rows share keys. Compiled, their gradients would add up in any order.
            key, value = key.index_select(2, key_index), value.index_select(2, key_index)
        return attend_in_groups(query, key, value, bias, layout, query.dtype, *options)

    with (
        torch.random.fork_rng([] if query.is_cpu else [device], seed is not None, device_type=device.type),
        torch.autocast(device.type, enabled=False),
    ):
        if seed is not None:
            torch.manual_seed(int(seed))
        yield attend


def _attend(inputs: list[Tensor], *rest: Any) -> Tensor:
    with _attention(inputs[0], *rest) as attend:
        return attend(*inputs)


def _attend_backward(grad: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    with _attention(inputs[0], *rest) as attend:  # plain autograd is switched off inside an operator
        grads = torch.func.vjp(attend, *inputs)[1](grad)
    return [tensor.contiguous() for tensor in grads]


def _empty_output(inputs: list[Tensor], *_: Any) -> Tensor:
    query, _key, value = inputs[:3]
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    tensors, lengths, key_index, seed, *ctx.options = inputs
    ctx.save_for_backward(*tensors, lengths, key_index, seed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, lengths, key_index, seed = ctx.saved_tensors
    grads = torch.ops.rawloop.attend_backward(grad, tensors, lengths, key_index, seed, *ctx.options)
    return grads, None, None, None, *[None] * len(ctx.options)


_ARGUMENTS = (
    "Tensor[] inputs, Tensor lengths, Tensor key_index, Tensor? seed, "
    "bool causal, float? scale, float dropout, SymInt? window, float? softcap, bool has_sinks"
)
_operator = torch.library.custom_op("rawloop::attend", _attend, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
_operator.register_fake(_empty_output)
_operator.register_autograd(_backward, setup_context=_save)
torch.library.custom_op(
    "rawloop::attend_backward", _attend_backward, mutates_args=(), schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]"
).register_fake(lambda grad, inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])
