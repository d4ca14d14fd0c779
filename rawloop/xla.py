"""What is easy to get silently wrong under torch_xla: the launch, moving a model, and an update with no host read."""

import os
from importlib import metadata
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError
from rawloop.optim import rate_factors

INSTALL = "pip install torch==2.9.0 torch_xla==2.9.0 (on a TPU: 'torch_xla[tpu]==2.9.0')"


def xla_setup() -> tuple[Any, torch.device]:
    """Turn on SPMD, and return a mesh of all devices, with the one axis "data", and the device that stands for them.

    With several hosts, each becomes a rank of a gloo group, so that logging and saving work as under torchrun.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            "Under torchrun each process would train a copy of its own, unsynchronised. Start this recipe with "
            "python, once on each host: one process drives all of a host's devices."
        )
    _check_installation()
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    devices = xr.global_runtime_device_count()
    mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
    xs.set_global_mesh(mesh)
    if xr.process_count() > 1:
        import torch_xla.distributed.xla_backend  # registers xla://

        dist.init_process_group("gloo", init_method="xla://")
    return mesh, torch_xla.device()


def _check_installation() -> None:
    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        raise UsageError(f"This recipe needs torch_xla. Install it with: {INSTALL}") from None
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise UsageError(f"torch_xla {version} does not work with torch {torch.__version__}. Mend it with: {INSTALL}")


def stop_fusion_between_blocks(net: nn.Module, device: torch.device) -> None:
    """For XLA's CPU backend. It changes no number.

    That compiler would recompute the whole residual stream inside each layer, which costs the square of the depth, and
    it ignores optimization barriers. But it never repeats a division, so each block's output is divided by one.
    """
    one = torch.ones(1).to(device)  # data, not a constant that could be folded away

    def divide(block: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return divide(block, inputs, output[0]), *output[1:]
        return output / one.to(output.dtype) if isinstance(output, Tensor) else output

    for block in repeated_blocks(net):
        block.register_forward_hook(divide)


def move_keeping_ties(net: nn.Module, device: torch.device) -> None:
    """Like `net.to(device)`, which to or from XLA would give each use of a tied weight a copy of its own."""
    first_names: dict[int, str] = {}
    names = {
        name: first_names.setdefault(id(weight), name) for name, weight in net.named_parameters(remove_duplicate=False)
    }
    net.to(device)
    for name, first in names.items():
        owner, _, attribute = name.rpartition(".")
        setattr(net.get_submodule(owner), attribute, net.get_parameter(first))


def allocate_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Give each weight that has a gradient its Adam state, on the device, and return the tensors of a weight's shape.

    State that appeared during the first step would make the second another program.
    """
    tensors = []
    for weight in (weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None):
        weight.grad = torch.zeros_like(weight)
        tensors.append(weight.grad)
        if isinstance(optimizer, torch.optim.AdamW):
            state = optimizer.state[weight]
            # Computed on the device: sent there, a 0 or a 1 would become a constant of the first program.
            state["step"] = weight.new_zeros(()) + float(state.get("step", 0))
            tensors += [state.setdefault(name, torch.zeros_like(weight)) for name in ("exp_avg", "exp_avg_sq")]
    return tensors


@torch.no_grad()
def step_if(finite: Tensor, optimizer: torch.optim.Optimizer, lr: Tensor) -> None:
    """Take the step of an AdamW or plain SGD where `finite` holds, and change nothing otherwise. Zero the gradients.

    Both arguments stay on the device. The state is the optimizer's own, so any other recipe can continue from it.
    """
    for group, factor in zip(optimizer.param_groups, rate_factors(optimizer), strict=True):
        rate = lr * factor
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            direction, state = weight.grad, optimizer.state.get(weight)
            if state:
                beta1, beta2 = group["betas"]
                new = {
                    "step": state["step"] + 1,
                    "exp_avg": beta1 * state["exp_avg"] + (1 - beta1) * weight.grad,
                    "exp_avg_sq": beta2 * state["exp_avg_sq"] + (1 - beta2) * weight.grad * weight.grad,
                }
                size = (new["exp_avg_sq"] / _one_minus_power(beta2, new["step"])).sqrt() + group["eps"]
                direction = new["exp_avg"] / _one_minus_power(beta1, new["step"]) / size
                for name, value in new.items():
                    state[name].copy_(torch.where(finite, value, state[name]))
            weight.copy_(torch.where(finite, weight - rate * (direction + group["weight_decay"] * weight), weight))
            weight.grad.zero_()


def _one_minus_power(beta: float, step: Tensor) -> Tensor:
    # In fp32, 1 - 0.999 ** step would keep only four digits.
    return -torch.expm1(step * float(np.log(max(beta, 1e-30))))
