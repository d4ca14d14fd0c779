"""A model that reads images and text, whether stock or the user's own, and which of its parts are trained."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import AutoModelForImageTextToText

from rawloop.errors import UsageError, say
from rawloop.models.decoder import load_decoder
from rawloop.optim import decay_param_groups, freeze
from rawloop.run.imports import build
from rawloop.vision.flags import VisionFlags


def load_model(args: VisionFlags, config: Any, processor: Any, **loading: Any) -> Any:
    """Return the model with the stage's parts frozen, and say how much of it trains. Seed torch first."""
    if args.own_model:
        offered = {"config": config, "processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}
        if not isinstance(model := build(args.own_model, "own_model", **offered), nn.Module):
            raise UsageError(f"--own_model must make an nn.Module, but made a {type(model).__name__}.")
    else:
        model = load_decoder(
            args.model_name_or_path,
            config,
            processor.tokenizer,
            revision=args.revision,
            will_train=args.do_train,
            kind=AutoModelForImageTextToText,
            **loading,
        )
    freeze(model, ["*"] if args.train_only else args.freeze, keep=args.train_only)
    counts: dict[str, list[int]] = {}
    for name, weight in model.named_parameters():
        count = counts.setdefault(name.removeprefix("model.").split(".")[0], [0, 0])
        count[:] = count[0] + weight.numel() * weight.requires_grad, count[1] + weight.numel()
    if not any(trained for trained, _ in counts.values()):
        raise UsageError("--freeze leaves no parameter to train.")
    if getattr(args, "lora_r", 0):  # the parts that are left get adapters
        return model
    say("Trainable: " + "; ".join(f"{part} {trained:,} of {total:,}" for part, (trained, total) in counts.items()))
    return model


def param_groups(
    model: Any, weight_decay: float, *, lr_scales: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Return the usual groups, or those of the model's own `param_groups()`. Call it after sharding."""
    if not hasattr(model, "param_groups"):
        return decay_param_groups(model, weight_decay, lr_scales=lr_scales)
    if lr_scales:
        raise UsageError("--lr_scales has no effect on a model with its own param_groups(). Leave it out.")
    groups = [
        {
            "params": [weight for weight in group["params"] if weight.requires_grad],
            "lr_scale": group.get("lr_scale", 1.0),
            "weight_decay": group.get("weight_decay", weight_decay * group.get("use_weight_decay", True)),
        }
        for group in model.param_groups()
    ]
    grouped = {weight for group in groups for weight in group["params"]}
    if left := [name for name, weight in model.named_parameters() if weight.requires_grad and weight not in grouped]:
        raise UsageError(f"The model's param_groups() leaves out {left[0]}, which is not frozen.")
    return [group for group in groups if group["params"]]
