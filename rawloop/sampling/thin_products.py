"""Linear layers on a few rows, spread over a CPU's threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

MOST_ROWS, FEWEST_WEIGHTS, BLOCKS_A_THREAD = 64, 2**16, 6


@contextmanager
def products_in_blocks(model: nn.Module) -> Iterator[None]:
    """MKL may leave a product of a few rows to one thread. It does share out a batch of them, one for each block.

    On two cores, this made sampling 16 replies from SmolLM2-135M about 1.3 times as fast.
    """
    threads = torch.get_num_threads()
    suits = threads > 1 and torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu")
    layers = [part for part in model.modules() if type(part) is nn.Linear and "forward" not in vars(part)] * suits
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.numel() >= FEWEST_WEIGHTS]
    for layer in layers:
        vars(layer)["forward"] = partial(_in_blocks, layer, math.gcd(layer.out_features, BLOCKS_A_THREAD * threads))
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _in_blocks(layer: nn.Linear, blocks: int, inputs: Tensor) -> Tensor:
    weight, rows = layer.weight, inputs.reshape(-1, inputs.shape[-1])
    is_plain = type(weight) is nn.Parameter and weight.is_contiguous() and weight.dtype == torch.float32
    if len(rows) > MOST_ROWS or not (is_plain and inputs.is_cpu):
        return nn.Linear.forward(layer, inputs)
    parts = torch.bmm(rows.expand(blocks, -1, -1), weight.view(blocks, -1, weight.shape[1]).mT)
    product = parts.transpose(0, 1).reshape(*inputs.shape[:-1], len(weight))
    return product if layer.bias is None else product.add_(layer.bias)
