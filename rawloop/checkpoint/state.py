"""Whatever a loop passes to a checkpoint as `state`: taking its value, and putting a saved value back."""

from typing import Any

import torch
from torch import Tensor


def snapshot(item: Any) -> Any:
    """Return the item as tensors and plain values, in dicts, lists and tuples. No tensor is copied."""
    if hasattr(item, "state_dict"):
        return item.state_dict()
    if isinstance(item, torch.Generator):
        return item.get_state()
    if isinstance(item, dict):
        return {key: snapshot(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        values = [snapshot(value) for value in item]
        return values if isinstance(item, list) else tuple(values)
    return item


@torch.no_grad()
def restore(item: Any, saved: Any) -> Any:
    """Undo `snapshot`, in place wherever the item allows it, and return the item or what must replace it."""
    if hasattr(item, "load_state_dict"):
        item.load_state_dict(saved)
    elif isinstance(item, torch.Generator):
        item.set_state(saved)
    elif isinstance(item, Tensor) and isinstance(saved, Tensor):
        return item.copy_(saved) if (item.shape, item.dtype) == (saved.shape, saved.dtype) else saved.to(item.device)
    elif isinstance(item, dict) and isinstance(saved, dict):
        values = {key: restore(item.get(key), value) for key, value in saved.items()}
        item.clear()
        item.update(values)
    elif isinstance(item, list | tuple) and isinstance(saved, list | tuple):
        items = [restore(item[index] if index < len(item) else None, value) for index, value in enumerate(saved)]
        if isinstance(item, tuple):
            return tuple(items)
        item[:] = items
    else:
        return saved
    return item
