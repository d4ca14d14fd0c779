"""A model that reads images and text, whether stock or the user's own, and which of its parts are trained."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import AutoModelForImageTextToText

from rawloop.errors import UsageError, say
from rawloop.models.decoder import set_stop_tokens
from rawloop.models.probes import refuse_non_causal
from rawloop.optim import decay_param_groups, freeze
from rawloop.run import LoraFlags
from rawloop.run.imports import build
from rawloop.run.models import new_or_pretrained
from rawloop.vision.flags import VisionFlags


def load_model(args: VisionFlags, config: Any, processor: Any, **loading: Any) -> Any:
    """Return the model with the stage's parts frozen, and say how much of it trains. Seed torch first.

    `loading` goes to `run.new_or_pretrained`.
    """
    if args.own_model:
        offered = {"config": config, "processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}
        model: Any = build(args.own_model, "own_model", **offered)
        if not isinstance(model, nn.Module):
            raise UsageError(f"--own_model must make an nn.Module, but made a {type(model).__name__}.")
    else:
        model = new_or_pretrained(AutoModelForImageTextToText, args, config, **loading)
        refuse_non_causal(model)
        set_stop_tokens(model, config, processor.tokenizer)
    freeze(model, ["*"] if args.train_only else args.freeze, keep=args.train_only)

    trained, total = Counter[str](), Counter[str]()
    for name, weight in model.named_parameters():
        part = name.removeprefix("model.").split(".")[0]
        total[part] += weight.numel()
        trained[part] += weight.numel() if weight.requires_grad else 0
    if not trained.total():
        raise UsageError("--freeze leaves no parameter to train.")
    if not (isinstance(args, LoraFlags) and args.lora_r):  # with LoRA, the parts that are left get adapters instead
        say("Trainable: " + "; ".join(f"{part} {trained[part]:,} of {total[part]:,}" for part in total))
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
