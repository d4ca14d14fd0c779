"""Load stock transformers classes with plain errors, and apply the model and optimizer flags to them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError, import_extra, is_rank_zero
from rawloop.run.flags import ModelFlags, OptimizerFlags


def from_pretrained(auto_class: Any, args: ModelFlags, **options: Any) -> Any:
    """Call `auto_class.from_pretrained` for the model that the flags name."""
    transformers.logging.disable_progress_bar()
    if not is_rank_zero():
        transformers.logging.set_verbosity_error()
    name = str(args.model_name_or_path)
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or not name):
        raise UsageError(f"--model_name_or_path: no such folder: {name}")
    if path.exists() and not (path / "config.json").exists():
        hint = f" Did you mean {path / 'model'}?" if (path / "model" / "config.json").exists() else ""
        raise UsageError(f"--model_name_or_path: {name} is not a folder with a config.json.{hint}")
    try:
        return auto_class.from_pretrained(str(path) if path.exists() else name, revision=args.revision, **options)
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        reason = " ".join(str(error).splitlines()[:2])
        raise UsageError(f"--model_name_or_path: cannot load {name}: {reason}") from None


def apply_model_flags(model: Any, args: ModelFlags) -> None:
    """Put the model in training mode, with dropout, checkpointing and compilation as the flags ask."""
    model.train()
    for module in model.modules():
        # Set on the modules, not in the config, so that the export keeps its own dropout.
        for name, value in list(vars(module).items()):
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.modules.dropout._DropoutNd))
            if args.disable_dropout and is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
        if args.fsdp and vars(module).get("layerdrop"):
            raise UsageError("This model skips layers at random, which hangs --fsdp. Add --disable_dropout.")
    if args.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"--gradient_checkpointing: {type(model).__name__} does not support it.")
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if args.torch_compile:
        for block in repeated_blocks(model):
            block.compile(dynamic=True)


def build_optimizer(groups: list[dict[str, Any]], args: OptimizerFlags) -> torch.optim.Optimizer:
    """Return the optimizer that the flags name. Its rate is 0 until the loop sets it."""
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    options: dict[str, Any] = {"lr": 0.0, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "adamw_8bit":
        return import_extra("bitsandbytes", "--optim adamw_8bit").optim.AdamW8bit(groups, **options)
    return torch.optim.AdamW(groups, fused=True, **options)
