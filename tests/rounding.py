"""Check LOMO's stochastic rounding on any device."""

import torch
from torch import nn

from rawloop import Lomo, lomo_backward


def assert_rounds_without_bias(dtype, device):
    """Zeros, subnormal numbers, and moves across zero and across a power of two, each drawn 2**15 times."""
    small = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps if dtype == torch.float16 else 2.0**-40
    starts = [0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 3 * small, small, -0.3, 1000.0]
    moves = [0.0, small / 4, -small / 4, 0.0, -1e-4, -1e-4, small / 8, -1.5 * small, 0.0123, 0.2]
    for decay in (0.0, 2**-4):
        start = torch.tensor(starts).to(device, dtype)[:, None].expand(-1, 2**15)
        weight, grad = nn.Parameter(start.clone()), (torch.tensor(moves) * -1024).to(device, dtype)[:, None]
        optimizer = Lomo([weight], 2**-10, weight_decay=decay)
        optimizer.param_groups[0]["loss_scale"] = 1.0
        lomo_backward((weight.float() * grad).sum(), optimizer)
        exact = start[:, 0].double() * (1 - decay / 1024) - grad[:, 0].double() / 1024
        for row, wanted in zip(weight.detach().cpu(), exact.cpu(), strict=True):
            low, high = row.min(), row.max()
            assert low.double() <= wanted <= high.double() and high in (low, torch.nextafter(low, high))
            assert abs(row.double().mean() - wanted) <= 0.012 * (high.double() - low.double())
