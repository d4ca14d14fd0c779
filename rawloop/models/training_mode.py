"""Set a stock model up for training: dropout, activation checkpointing and compilation."""

from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError
from rawloop.models.compiling import compile_forward
from rawloop.models.experts import autocast_experts
from rawloop.models.mixers import mixers_of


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
    mixers = set(mixers_of(model))
    for block in repeated_blocks(model):
        compile_forward(block, mixers)


def recompute_layers(model: Any, share: float | None, *, offload: bool = False) -> None:
    """Turn on activation checkpointing for the first `share` of the layers. `offload` keeps their inputs on the host.

    The last layers are the ones to spare, because the backward pass frees their activations first.
    """
    blocks = repeated_blocks(model)
    spared = set(blocks[len(blocks) if share is None else round(share * len(blocks)) :])
    if hasattr(model, "enable_gradient_checkpointing"):  # diffusers

        def run(block: nn.Module, *inputs: Any) -> Any:
            if block in spared:
                return block(*inputs)
            with _saved_on_the_host(inputs[0]) if offload else nullcontext():
                return checkpoint(block, *inputs, use_reentrant=False)

        model.enable_gradient_checkpointing(run)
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
    if offload:
        for block in blocks:
            if getattr(block, "gradient_checkpointing", False):
                _offload_input(block)


def _offload_input(block: nn.Module) -> None:
    """transformers' own offloading lies inside the layer's forward, where it keeps the layer from being compiled."""
    if type(block).__call__ is not nn.Module.__call__:  # older versions checkpoint the hooks too
        raise UsageError("--activation_offloading needs a newer transformers: pip install --upgrade transformers")
    stack = ExitStack()

    def enter(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        stack.enter_context(_saved_on_the_host(args[0] if args else kwargs["hidden_states"]))

    block.register_forward_pre_hook(enter, with_kwargs=True)
    block.register_forward_hook(lambda *_: stack.close(), always_call=True)


def _saved_on_the_host(hidden: Tensor) -> saved_tensors_hooks:
    """Move only this tensor when it is saved. A compiled layer also saves its weights, which must stay."""
    host, address = save_on_cpu(pin_memory=hidden.is_cuda), id(hidden.untyped_storage())

    def pack(tensor: Tensor) -> Any:
        return host.pack_hook(tensor) if id(tensor.untyped_storage()) == address else tensor.detach()

    return saved_tensors_hooks(pack, lambda kept: kept if isinstance(kept, Tensor) else host.unpack_hook(kept))
