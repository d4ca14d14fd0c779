"""The flags for LoRA and QLoRA, and what they do to a model."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rawloop.errors import UsageError, import_extra, say
from rawloop.models.adapter_folders import adapter_at
from rawloop.models.lora import add_adapters, lora_config
from rawloop.models.merging import convert_for_training
from rawloop.run.flags import Flags, UsualRate, refuse_unused
from rawloop.run.released import newest_saved
from rawloop.run.settings import flag

SHAPE_FLAGS = ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "use_rslora")


@dataclass
class LoraFlags(Flags):
    """The flags for LoRA and QLoRA."""

    lora_r: int = flag(0, "Freeze the model, and train LoRA adapters of this rank; 0 for none.", fixed=True, low=0)
    lora_alpha: float = flag(32.0, "An adapter's output is scaled by this over the rank.", fixed=True, low=1e-9)
    lora_dropout: float = flag(0.05, "Dropout on each adapter's input.", fixed=True, low=0, high=0.99)
    lora_target_modules: tuple[str, ...] = flag((), "By default linear layers and experts, but no head.", fixed=True)
    lora_modules_to_save: tuple[str, ...] = flag((), "Modules to train whole. A new head always is.", fixed=True)
    use_rslora: bool = flag(False, "Scale by the square root of the rank instead.", fixed=True)
    load_in_4bit: bool = flag(False, "QLoRA: keep the frozen layers in 4 bits. Needs bitsandbytes.", fixed=True)
    merge_adapter: bool = flag(True, "false: write only adapter/, and no merged model/.")

    def __post_init__(self) -> None:
        super().__post_init__()
        args: Any = self
        if not self.lora_r:
            return refuse_unused(self, "without --lora_r", *SHAPE_FLAGS, "load_in_4bit", "merge_adapter")
        import_extra("peft", "--lora_r")
        if isinstance(args.learning_rate, UsualRate):
            args.learning_rate = float(f"{10 * args.learning_rate:g}")
        if hasattr(args, "scratch_width") and not (args.model_name_or_path or getattr(args, "own_model", None)):
            raise UsageError("--lora_r needs --model_name_or_path: LoRA adapts a model that is already trained.")
        if self.load_in_4bit:
            import_extra("bitsandbytes", "--load_in_4bit")
            if args.fsdp:
                raise UsageError("--fsdp cannot shard 4-bit weights. Leave out --fsdp or --load_in_4bit.")
        if adapter := self.named_adapter():
            refuse_unused(self, "when an adapter goes on training, because it has its own", *SHAPE_FLAGS)
            if adapter.get("r") != self.lora_r:
                raise UsageError(
                    f"--lora_r is {self.lora_r}, but the adapter in {adapter['folder']} has rank {adapter.get('r')}."
                    " Give that rank to go on training it, or name the merged model to begin a new adapter."
                )

    def refuse_given(self, given: Collection[str]) -> None:
        super().refuse_given(given)
        if "lora_dropout" in given and not self.lora_r:
            raise UsageError("--lora_dropout has no effect without --lora_r. Leave it out.")
        adapter = self.named_adapter() if self.lora_r else None
        for name in ("lora_alpha", "lora_dropout", "use_rslora"):
            if adapter and name in given and getattr(self, name) != adapter.get(name):
                raise UsageError(
                    f"--{name} has no effect when an adapter goes on training, because it has its own: "
                    f"{adapter.get(name)}. Leave it out."
                )
        if self.lora_dropout and getattr(self, "disable_dropout", False):
            if "lora_dropout" in given:
                cause = "with --disable_dropout" if "disable_dropout" in given else "here, as dropout is off"
                raise UsageError(
                    f"--lora_dropout has no effect {cause}. Leave it out, or give --disable_dropout false. To continue "
                    "a run that began with it, give --config RUN/run.yaml instead."
                )
            if self.lora_dropout != LoraFlags.lora_dropout:
                say(f"disable_dropout is on, so this run trains without its lora_dropout of {self.lora_dropout}.")

    def named_adapter(self) -> dict[str, Any] | None:
        """Return the config of the adapter that the flags name in place of a model, if they do."""
        return adapter_at(getattr(self, "pretrained_transformer_path", None) or vars(self)["model_name_or_path"])

    def lora_config(self, model: Any) -> tuple[Any, Path | None]:
        """Return PEFT's config for this model, and the folder of the adapter that goes on training, if one does."""
        is_merged_in = adapter_at(getattr(model, "name_or_path", None))
        folder = None if is_merged_in else (self.named_adapter() or {}).get("folder")
        shape: Any = {"r": self.lora_r, "lora_alpha": self.lora_alpha, "lora_dropout": self.lora_dropout}
        modules: Any = {"targets": self.lora_target_modules, "whole": self.lora_modules_to_save}
        modules["resumed"] = (adapter_at(str(self._last_saved() or "")) or {}).get("folder")
        return lora_config(
            model, folder, revision=vars(self)["revision"], use_rslora=self.use_rslora, **shape, **modules
        ), folder

    def _last_saved(self) -> Path | None:
        """Return the checkpoint that the flags name, or the newest in the folder that they name."""
        for name in ("resume_from_checkpoint", "output_dir"):
            if (place := getattr(self, name, None)) and (path := Path(place).expanduser()).is_dir():
                return path if adapter_at(place) else newest_saved(path)
        return None


def add_lora(model: Any, args: Any, device: torch.device, dtype: torch.dtype) -> None:
    """If the flags ask for LoRA, freeze the model and put PEFT's adapters into it, in place.

    `dtype` is the type that the loop computes in. The model keeps its class. Frozen layers get no adapter. A run that
    continues from a checkpoint adapts what it did there.
    """
    if args.lora_r:
        from rawloop.models.lean_lora import make_lean

        config, folder = args.lora_config(model)
        if args.load_in_4bit:
            from rawloop.models.quantising import quantise

            quantise(model, device, dtype)
        add_adapters(model, config, folder, revision=args.revision, seed=args.seed)
        make_lean(model)
        if not args.fsdp:  # `shard` converts each rank's own rows
            convert_for_training(model, dtype)
    sizes = [(_count(weight), weight.requires_grad) for weight in model.parameters()]
    trained, total = sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)
    say(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")


def add_lora_to_trained_base(model: Any, args: Any) -> list[str]:
    """As `add_lora`, for LOMO: the base goes on being trained, in its own type. Return the adapters' names."""
    if not args.lora_r:
        return []
    from rawloop.models.lean_lora import make_lean

    refuse_unused(args, "when the base is trained too", "lora_modules_to_save")
    base, (config, folder) = set(model.parameters()), args.lora_config(model)
    config.modules_to_save = config.trainable_token_indices = None
    add_adapters(model, config, folder, revision=args.revision, seed=args.seed)
    make_lean(model, linear=False)
    model.requires_grad_(True)
    return [name for name, weight in model.named_parameters() if weight not in base]


def _count(weight: Any) -> int:
    return weight.quant_state.shape.numel() if hasattr(weight, "quant_state") else weight.numel()
