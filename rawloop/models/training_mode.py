"""Set a stock model up for training: dropout, activation checkpointing and compilation."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError
from rawloop.models.compiling import compile_forward
from rawloop.models.experts import autocast_experts


def start_training(model: Any, *, dropout: bool) -> None:
    """Put the model in training mode. Dropout is taken off the modules, not the config, so the export keeps its own."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False  # one that the user's own code loaded
    model.train()
    autocast_experts(model)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.modules.dropout._DropoutNd))
            if not dropout and is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            # Padding that follows a causal row needs no mask, and looking for it would wait for the device.
            module.warn_if_padding_and_no_attention_mask = lambda *_: None


def compile_blocks(model: nn.Module) -> None:
    for block in repeated_blocks(model):
        compile_forward(block)


def recompute_layers(model: Any, share: float | None) -> None:
    """Turn on activation checkpointing for the first `share` of the layers.

    The last layers are the ones to spare, because the backward pass frees their activations first.
    """
    blocks = repeated_blocks(model)
    spared = set(blocks[len(blocks) if share is None else round(share * len(blocks)) :])
    if hasattr(model, "enable_gradient_checkpointing"):  # diffusers
        run = partial(checkpoint, use_reentrant=False)
        model.enable_gradient_checkpointing(
            lambda block, *inputs: block(*inputs) if block in spared else run(block, *inputs)
        )
        return
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UsageError(f"--gradient_checkpointing: {type(model).__name__} does not support it.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # it would send the backward pass through frozen parts
    modules: list[Any] = [module for block in spared for module in block.modules()]
    for module in modules:
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False
