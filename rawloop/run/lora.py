"""Put the adapters that the flags ask for into a model."""

from pathlib import Path
from typing import Any

import torch

from rawloop.errors import say
from rawloop.models.adapter_folders import adapter_at
from rawloop.models.lora import add_adapters, lora_config
from rawloop.models.merging import convert_for_training
from rawloop.run.flags import ModelFlags, RunFlags, as_group, refuse_unused
from rawloop.run.lora_flags import LoraFlags, named_adapter
from rawloop.run.plan import Plan, plan_of


def add_lora(
    model: Any, args: LoraFlags, device: torch.device, dtype: torch.dtype, *, plan: Plan | None = None
) -> None:
    """If the flags ask for LoRA, freeze the model and put PEFT's adapters into it, in place.

    `dtype` is the type that the loop computes in. The model keeps its class. Frozen layers get no adapter. A run that
    continues from the checkpoint of its `plan` adapts what it did there. By default that is the plan made for `args`.
    """
    if args.lora_r:
        config, folder = _peft_config(model, args, plan)
        if args.load_in_4bit:
            from rawloop.models.quantising import quantise

            quantise(model, device, dtype)
        _add(model, args, config, folder, lean_linear=True)
        if not as_group(args, ModelFlags).fsdp:  # `shard` converts each rank's own rows
            convert_for_training(model, dtype)
    total = sum(_count(weight) for weight in model.parameters())
    trained = sum(_count(weight) for weight in model.parameters() if weight.requires_grad)
    say(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")


def add_lora_to_trained_base(model: Any, args: LoraFlags, *, plan: Plan | None = None) -> list[str]:
    """As `add_lora`, for LOMO: the base goes on being trained, in its own type. Return the adapters' names."""
    if not args.lora_r:
        return []
    refuse_unused(args, "when the base is trained too", "lora_modules_to_save")
    base = set(model.parameters())
    config, folder = _peft_config(model, args, plan)
    config.modules_to_save = config.trainable_token_indices = None
    _add(model, args, config, folder, lean_linear=False)
    model.requires_grad_(True)
    return [name for name, weight in model.named_parameters() if weight not in base]


def _add(model: Any, args: LoraFlags, config: Any, folder: Path | None, *, lean_linear: bool) -> None:
    from rawloop.models.lean_lora import make_lean

    revision, seed = as_group(args, ModelFlags).revision, as_group(args, RunFlags).seed
    add_adapters(model, config, folder, revision=revision, seed=seed)
    make_lean(model, linear=lean_linear)


def _peft_config(model: Any, args: LoraFlags, plan: Plan | None) -> tuple[Any, Path | None]:
    """Return PEFT's config for this model, and the folder of the adapter that goes on training, if one does."""
    is_merged_in = adapter_at(getattr(model, "name_or_path", None))
    adapter = None if is_merged_in else named_adapter(args)
    folder = adapter["folder"] if adapter else None
    plan = plan or plan_of(args)
    checkpoint = plan.checkpoint if plan else None
    config = lora_config(
        model,
        folder,
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        use_rslora=args.use_rslora,
        revision=as_group(args, ModelFlags).revision,
        targets=args.lora_target_modules,
        whole=args.lora_modules_to_save,
        resumed=checkpoint if checkpoint and adapter_at(str(checkpoint)) else None,
    )
    return config, folder


def _count(weight: Any) -> int:
    return weight.quant_state.shape.numel() if hasattr(weight, "quant_state") else weight.numel()
