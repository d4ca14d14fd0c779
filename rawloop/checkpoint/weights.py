"""A model as a checkpoint sees it: without its wrappers, as tensors by name, and as a config."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rawloop.checkpoint.config_file import files_of, reword_config

WEIGHTS = "model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"  # the only name that its from_pretrained looks for


def weights_file(model: nn.Module) -> str:
    return DIFFUSERS_WEIGHTS if _is_diffusers(model) else WEIGHTS


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
        model = model.module if isinstance(model, DistributedDataParallel) else model.get_submodule("_orig_mod")
    return model


def class_of(model: nn.Module) -> Any:
    """FSDP gives the modules that it shards a subclass of its own."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def weights_to_store(model: nn.Module) -> dict[str, Tensor]:
    """Leave out only the names that `from_pretrained` ties again; any other module's state dict stays complete."""
    weights = named_weights(model)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return {name: tensor for name, tensor in weights.items() if weights.get(ties.get(name, "")) is not tensor}


def write_config(
    model: Any, folder: Path, *, name: str = "config.json", base: Path | None = None, whole: Any = None, **changes: Any
) -> None:
    """Write what `from_pretrained` needs besides the weights, if the model is one of transformers' or diffusers'.

    The config is worded as in `base`, which is by default the folder that the model came from. With `whole`, the
    config of a larger model, that one is written, with this one as its language model.
    """
    kind = class_of(model).__name__
    if _is_diffusers(model):
        fields = json.loads(model.to_json_string()) | {"_class_name": kind}
        fields.pop("_name_or_path", None)
        (folder / name).write_text(json.dumps(fields, indent=2), encoding="utf-8")
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    changes = {"dtype": next(model.parameters()).dtype, **changes}
    config.update(changes)
    if whole is None:
        config.architectures = [kind]
    else:
        config, text = copy.deepcopy(whole), config
        config.update(changes | {"text_config": text})
    for part in (config, config.get_text_config()):
        if getattr(part, "quantization_config", True) is None:
            del part.quantization_config
    config.save_pretrained(folder)
    reword_config(type(config), folder / "config.json", base or files_of(getattr(config, "name_or_path", None)))
    (folder / "config.json").rename(folder / name)
    if getattr(model, "generation_config", None) is not None:
        # Its save_pretrained refuses settings that are merely unused, which must not cost anyone a checkpoint.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _is_diffusers(model: nn.Module) -> bool:
    return any(kind.__module__ == "diffusers.models.modeling_utils" for kind in type(model).__mro__)
