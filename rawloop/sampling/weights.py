"""Have the weights at hand for many small forwards: gathered, cast once, and spread over a CPU's threads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.distributed import any_rank, is_sharded

MOST_ROWS, FEWEST_WEIGHTS, BLOCKS_A_THREAD = 64, 2**16, 6
Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]


def spare_bytes(device: torch.device) -> int:
    """Return what sampling may take for one purpose: half of a GPU's free memory, or else 2 GB."""
    if device.type != "cuda":
        return 2 * 10**9
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused) // 2


def blocks_to_gather(model: Any) -> list[Any]:
    """Return the FSDP blocks that are sharded now, if all ranks can hold them whole. Every rank must call it."""
    blocks = [part for part in model.modules() if hasattr(part, "reshard") and any(map(is_sharded, part.parameters()))]
    in_16_bits = torch.is_autocast_enabled(model.device.type)  # `shard` then gathers them in that type
    size = sum(one.numel() * (2 if in_16_bits else one.itemsize) for one in model.parameters() if is_sharded(one))
    return [] if any_rank(size > spare_bytes(model.device))[0] else blocks


def linear_forwards(model: Any, *, records: bool) -> Forwards:
    """Return quicker forwards for the model's plain linear layers, where this device has any."""
    layers = [part for part in model.modules() if type(part) is nn.Linear and "forward" not in vars(part)]
    layers = [layer for layer in layers if type(layer.weight) is nn.Parameter and layer.weight.dtype == torch.float32]
    device, threads = model.device.type, torch.get_num_threads()
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return {layer: partial(_with_copy, layer, layer.weight.to(dtype)) for layer in layers if records}
    if device != "cpu" or threads == 1 or not torch.backends.mkl.is_available():
        return {}
    layers = [layer for layer in layers if layer.weight.numel() >= FEWEST_WEIGHTS and layer.weight.is_contiguous()]
    return {one: partial(_in_blocks, one, math.gcd(one.out_features, BLOCKS_A_THREAD * threads)) for one in layers}


@contextmanager
def using(forwards: Forwards, *, records: bool) -> Iterator[None]:
    """A graph must not read autocast's own copies of the weights, because they are freed whenever an autocast ends."""
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(caches_casts and not records)
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        for layer in forwards:
            del layer.forward


def _with_copy(layer: nn.Linear, copy: Tensor, inputs: Tensor) -> Tensor:
    return F.linear(inputs, copy if torch.is_autocast_enabled(inputs.device.type) else layer.weight, layer.bias)


def _in_blocks(layer: nn.Linear, blocks: int, inputs: Tensor) -> Tensor:
    """MKL may leave a product of a few rows to one thread. It does share out a batch of them, one for each block.

    On two cores, this made sampling 16 replies from SmolLM2-135M about 1.3 times as fast.
    """
    weight, rows = layer.weight, inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > MOST_ROWS:
        return nn.Linear.forward(layer, inputs)
    parts = torch.bmm(rows.expand(blocks, -1, -1), weight.view(blocks, -1, weight.shape[1]).mT)
    product = parts.transpose(0, 1).reshape(*inputs.shape[:-1], len(weight))
    return product if layer.bias is None else product.add_(layer.bias)
