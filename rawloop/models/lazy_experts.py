"""Put off stacking a mixture's experts, so that a rank which keeps only some of them never reads the others.

Files hold each expert on its own, and transformers copies all of a layer's into one tensor as it loads them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# What can be asked of a tensor, or done to it, without its values.
WITHOUT_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "element_size", "layout", "empty_like"),
    *("dtype", "is_floating_point", "is_complex", "device", "is_meta", "is_cpu", "is_cuda", "__hash__"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
}


class stack_later(TorchFunctionMode):
    """While inside, `torch.stack` of matrices returns a `LateStack`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.stack and _axis(args, kwargs or {}) == 0 and not types:
            parts = list(args[0])
            if len({(part.shape, part.dtype) for part in parts}) == 1 and parts[0].ndim == 2 and parts[0].is_cpu:
                return _late_stack(parts.__getitem__, (len(parts), *parts[0].shape), parts[0].dtype)
        return function(*args, **kwargs or {})


class LateStack(Tensor):
    """A tensor whose memory stays untouched, and so costs nothing, until its values are first needed.

    Taking a rank's rows, and the forward of a probe, are served from copies instead.
    """

    pending: list[Callable[[int], Tensor]]  # what makes each row. Aliases share the list, and filling empties it.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        with torch._C.DisableTorchFunctionSubclass():
            if name in WITHOUT_VALUES:
                return function(*args, **kwargs)
            if name == "detach":
                return _sharing(function(*args), args[0].pending)
            if name == "cat" and all(map(_is_pending, args[0])) and (axis := _axis(args, kwargs)) in (1, 2):
                makers, shape = [part.pending[0] for part in args[0]], [*args[0][0].shape]
                shape[axis] = sum(part.shape[axis] for part in args[0])
                return _late_stack(
                    lambda at: torch.cat([make(at) for make in makers], axis - 1), shape, args[0][0].dtype
                )
            if args and _is_pending(stack := args[0]) and not (stack.requires_grad and torch.is_grad_enabled()):
                if name == "narrow" and len(args) == 4 and args[1] == 0:
                    return _write(stack, stack.new_empty(args[3], *stack.shape[1:]), args[2])
                if name in ("to", "transpose", "baddbmm"):
                    result = function(copy := _write(stack, torch.empty_like(stack)), *args[1:], **kwargs)
                    return stack if result is copy else result
            tree_map_only(LateStack, _fill, (args, kwargs))
            return function(*args, **kwargs)


def _axis(args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    if "out" in kwargs or not args:
        return None
    return args[1] if len(args) > 1 else kwargs.get("dim", 0)


def _is_pending(tensor: Any) -> bool:
    return isinstance(tensor, LateStack) and bool(tensor.pending)


def _late_stack(make_row: Callable[[int], Tensor], shape: Sequence[int], dtype: torch.dtype) -> LateStack:
    return _sharing(torch.empty(*shape, dtype=dtype, device="cpu"), [make_row])


def _sharing(memory: Tensor, pending: list[Callable[[int], Tensor]]) -> LateStack:
    stack = memory.as_subclass(LateStack)
    stack.pending = pending
    return stack


def _write(stack: LateStack, target: Tensor, first: int = 0) -> Tensor:
    for at, row in enumerate(target.data, first):
        row.copy_(stack.pending[0](at))
    return target


def _fill(stack: LateStack) -> None:
    if stack.pending:
        _write(stack, stack)
        stack.pending.clear()
