"""Tensors to and from safetensors files, one at a time, and nested state to and from JSON. Nothing is pickled."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from rawloop.checkpoint.manifest import stamp
from rawloop.distributed import is_sharded, shard_like
from rawloop.errors import UsageError
from rawloop.folders import flush

Growth = tuple[int, int] | None  # a vocabulary's size in a file, and in the model
INDEX = ".index.json"  # after the name of a file that is in parts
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


def gathered(tensor: Any) -> Tensor:
    """Return the tensor whole. For a sharded one this is a collective, so every rank must call it.

    For a meta tensor with a `compute` function, that function gives the values.
    """
    if hasattr(tensor, "compute"):
        return tensor.compute()
    if tensor.device.type == "xla":  # there the copy to the host is what gathers
        return tensor.cpu().detach()
    if not is_sharded(tensor):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # an offloaded shard is on the host


def computed_later(shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor]) -> Tensor:
    meta: Any = torch.empty(shape, dtype=dtype, device="meta")
    meta.compute = compute
    return meta


def write_tensors(path: Path, layout: Mapping[str, Tensor], values: Iterator[Tensor]) -> dict[str, int]:
    """Write and flush a safetensors file with the names and shapes of `layout`. Return its size and checksum.

    The contents are drawn from `values`. The library's own writer wants every tensor in host memory at once, which a
    sharded model may not fit.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in layout.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(encoded := len(encoded).to_bytes(8, "little") + encoded)
        checksum = zlib.crc32(encoded)
        for _ in layout:
            value = next(values)
            if value.numel():
                file.write(content := value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                checksum = zlib.crc32(content, checksum)
    flush(path)
    return {"bytes": len(encoded) + end, "crc32": checksum}


def has_own_header(path: Path) -> bool:
    """Whether `write_tensors` made this file. The library's own writer puts no spaces in a header."""
    with path.open("rb") as file:
        return b'": ' in file.read(64)[8:]


def exists(path: Path) -> bool:
    """Whether there is such a file of tensors, whole or in parts."""
    return path.exists() or path.with_name(path.name + INDEX).exists()


def tensor_files(folder: Path) -> list[Path]:
    """Return a folder's files of tensors. One that is in parts is listed once, by the name that it would have whole."""
    return sorted({folder / re.sub(r"-\d{5}-of-\d{5}", "", path.name) for path in folder.glob("*.safetensors")})


def _parts(path: Path) -> dict[str, str] | None:
    index = path.with_name(path.name + INDEX)
    return None if path.exists() or not index.exists() else _weight_map(index, stamp(index.stat()))


@lru_cache(maxsize=4)
def _weight_map(index: Path, version: tuple[int, ...]) -> dict[str, str]:
    return json.loads(index.read_bytes())["weight_map"]


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    if parts := _parts(path):
        return {name: shape for part in {*parts.values()} for name, shape in read_shapes(path.with_name(part)).items()}
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_tensor(path: Path, name: str, like: Any = None, copy: bool = True, growth: Growth = None) -> Tensor:
    """Return one stored tensor; if `like` is sharded and has as many rows, only this rank's part of it."""
    # Mapping the file afresh each time keeps the pages already read from piling up in memory.
    with safe_open(path.with_name(parts[name]) if (parts := _parts(path)) else path, "pt") as file:
        tensor = file.get_tensor(name)
        if (shape := grown(tuple(tensor.shape), growth)) != tensor.shape:
            tensor, stored = tensor.new_zeros(shape), tensor
            tensor[tuple(map(slice, stored.shape))] = stored
        tensor = shard_like(tensor, like)
        return tensor.clone() if copy else tensor


def grown(shape: tuple[int, ...], growth: Growth) -> tuple[int, ...]:
    return tuple(growth[1] if growth and size == growth[0] else size for size in shape)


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
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)
