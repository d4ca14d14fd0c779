"""Run a model that is still in host memory on the accelerator, without moving it and without room for all of it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def on_the_accelerator(model: Any) -> Iterator[None]:
    """While inside, the model computes where it will be trained: some kernels that it calls run nowhere else.

    Each layer is copied there only for its own forward. Afterwards the model has the very tensors that it had, so
    those that are mapped from a file stay so.
    """
    device = torch.accelerator.current_accelerator(check_available=True)
    # No package has kernels only for these two, and there a few tiny forwards are quicker on the CPU.
    if device is None or device.type in ("mps", "xla") or model.device.type != "cpu":
        yield
        return
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    in_layers = {module for layer in layers for module in layer.modules()}
    visits: list[ExitStack] = []

    def arrive(layer: nn.Module, args: Any) -> None:
        visits.append(_copy_to(device, layer.modules()))

    def leave(layer: nn.Module, args: Any, output: Any) -> None:
        visits.pop().close()

    with _copy_to(device, set(model.modules()) - in_layers) as cleanup:
        for layer in layers:
            cleanup.enter_context(layer.register_forward_pre_hook(arrive))
            cleanup.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


def _copy_to(device: torch.device, modules: Iterable[nn.Module]) -> ExitStack:
    """Give the modules copies of their tensors until the result is closed. Gradients still lead to the originals."""
    copies: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    with ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, dict(table))
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = copies[tensor] = copies.get(tensor, tensor).to(device)
        return undo.pop_all()
