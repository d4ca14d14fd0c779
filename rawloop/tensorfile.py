"""Tensors to and from safetensors files, one at a time, and nested state to and from JSON. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from rawloop.distributed import is_sharded
from rawloop.errors import UsageError

Growth = tuple[int, int] | None  # a vocabulary's size in a file, and in the model
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Order tensors widest type first, which keeps each one aligned in the file; refuse what cannot be stored."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise UsageError(f"Cannot save {name}: a safetensors file holds only dense tensors of ordinary types.")
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def gathered(tensors: Iterable[Any]) -> Iterator[Tensor]:
    """Yield each tensor whole. For sharded ones this is a collective, so every rank must run through it."""
    for tensor in tensors:
        if tensor.device.type == "xla":  # there the copy to the host is what gathers
            yield tensor.cpu().detach()
        else:
            yield tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def write_tensors(path: Path, layout: Mapping[str, Tensor], values: Iterator[Tensor]) -> None:
    """Write a safetensors file with the names and shapes of `layout`, drawing the contents from `values`.

    The library's own writer wants every tensor in host memory at once, which a sharded model may not fit.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in layout.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _ in layout:
            value = next(values)
            if value.numel():
                file.write(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_tensor(path: Path, name: str, like: Any = None, copy: bool = True, growth: Growth = None) -> Tensor:
    """Return one stored tensor; if `like` is sharded and of that shape, only this rank's part of it."""
    # Mapping the file afresh each time keeps the pages already read from piling up in memory.
    with safe_open(path, "pt") as file:
        tensor = file.get_tensor(name)
        for axis, size in enumerate(grown(tuple(tensor.shape), growth)):
            if (extra := size - tensor.shape[axis]) > 0:
                tensor = torch.cat(
                    [tensor, torch.zeros_like(tensor.narrow(axis, 0, 1)).repeat_interleave(extra, axis)], axis
                )
        tensor = shard_like(tensor, like)
        return tensor.clone() if copy else tensor


def grown(shape: tuple[int, ...], growth: Growth) -> tuple[int, ...]:
    return tuple(growth[1] if growth and size == growth[0] else size for size in shape)


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    if like is None or not is_sharded(like) or like.shape != tensor.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def to_json(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return nested state in a form that JSON holds exactly. Its tensors go into `tensors`, named by their path."""
    if isinstance(value, Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = [[to_json(key, name, tensors), to_json(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [to_json(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"Cannot save {name}: a checkpoint holds no pickle, so it cannot hold a {type(value).__name__}.")


def from_json(value: Any, fetch: Callable[[str], Tensor]) -> Any:
    """Undo `to_json`, getting each tensor from `fetch`."""
    if isinstance(value, list):
        return [from_json(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return fetch(content)
    items = from_json(content, fetch)
    return tuple(items) if kind == "tuple" else Counter(dict(items)) if kind == "counter" else dict(items)
