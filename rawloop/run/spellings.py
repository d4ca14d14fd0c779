"""Other tools' names for rawloop's settings, and the settings that are different ways to say one thing."""

from collections.abc import Callable, Collection
from typing import Any

SWITCHES = ("bf16", "fp16")  # they take no value
ALIASES = {
    "dataset_name": "data_path",
    "train_file": "data_path",
    "validation_file": "eval_data_path",
    "max_sequence_length": "max_length",
    "data_max_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "clip_grad_norm": "max_grad_norm",
    "base_model_path": "model_name_or_path",
    "pretrained": "model_name_or_path",
    "train_batch_size": "per_device_train_batch_size",
    "max_train_steps": "max_steps",
    "optimizer": "optim",
    "use_8BitAdam": "use_8bit_adam",
    "use_8bitadam": "use_8bit_adam",
    "adam_weight_decay": "weight_decay",
    "lr_scheduler": "lr_scheduler_type",
    "lr_warmup_steps": "warmup_steps",
    "checkpointing_steps": "save_steps",
    "checkpoints_total_limit": "save_total_limit",
    "validation_step": "eval_steps",
    "experiment_name": "run_name",
    "nccl_timeout": "ddp_timeout",
    "bf16": "mixed_precision",
    "fp16": "mixed_precision",
    "warmup": "warmup_steps",
    "tag": "run_name",
    "local_rank": "ddp_timeout",  # accepted wherever there are ranks, and ignored: LOCAL_RANK says the same
}
# Ways to say one thing. A flag for any of them replaces the file's value for the others.
RIVALS = [
    ("max_steps", "num_train_epochs"),
    ("warmup_steps", "warmup_ratio"),
    ("global_batch_size", "gradient_accumulation_steps"),
    ("eval_data_path", "eval_fraction", "eval_split"),
]


def respelt(written: str, text: Any, fields: Collection[str], convert: Callable[[Any], Any]) -> tuple[str, Any]:
    """Return the field that a setting stands for, and its text there. `convert(kind)` reads the text as written.

    A field's own name always means that field, even if it is also an alias.
    """
    if written in fields:
        return written, text
    name = ALIASES.get(written, written)
    if written in SWITCHES:
        text = written if convert(bool) else "no"
    if name == "mixed_precision" and name not in fields:  # the weights are then in the type that is computed in
        return "dtype", "fp32" if text in ("no", "auto") else text
    if written == "warmup" and name in fields and 0 < convert(float) < 1:
        return "warmup_ratio", text
    return name, text


def outdated_by(layer: dict[str, Any], earlier: dict[str, Any]) -> set[str]:
    """Return the earlier settings that would contradict this layer, so that a flag can overrule a preset."""
    given = {name for name, value in layer.items() if value is not None}
    outdated = {name for rivals in RIVALS if given & set(rivals) for name in rivals}
    if "data_path" in given and earlier.get("data_path") not in (None, layer["data_path"]):
        outdated |= {"dataset_config_name", "dataset_revision", "train_split", "eval_split"}
    for action in ("eval", "save"):
        if layer.get(f"{action}_strategy", "steps") != "steps":
            outdated.add(f"{action}_steps")
        elif f"{action}_steps" in given:
            outdated.add(f"{action}_strategy")
    for columns in ({"text_column", "text_pair_column"}, {"prompt_format", "completion_format"}):
        if given & columns:
            outdated.add("text_format")
        elif "text_format" in given:
            outdated |= columns
    return outdated
