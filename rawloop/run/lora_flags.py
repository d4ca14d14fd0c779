"""The flags for LoRA and QLoRA."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rawloop.errors import UsageError, import_extra, say
from rawloop.models.adapter_folders import adapter_at
from rawloop.run.flags import (
    USUAL_EXPORT,
    Flags,
    ModelFlags,
    RecipeFlags,
    RunFlags,
    UsualRate,
    as_group,
    export_form,
    refuse_unused,
)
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
        if not self.lora_r:
            return refuse_unused(self, "without --lora_r", *SHAPE_FLAGS, "load_in_4bit", "merge_adapter")
        import_extra("peft", "--lora_r")
        run = as_group(self, RunFlags)
        if isinstance(run.learning_rate, UsualRate):
            run.learning_rate = float(f"{10 * run.learning_rate:g}")
        if export_form(run) != USUAL_EXPORT and not self.merge_adapter:
            say("warning: --export_dtype and --max_shard_size are for model/. adapter/ is one file, in fp32.")
        if isinstance(self, RecipeFlags) and self.starts_from_scratch():
            raise UsageError("--lora_r needs --model_name_or_path: LoRA adapts a model that is already trained.")
        if self.load_in_4bit:
            import_extra("bitsandbytes", "--load_in_4bit")
            if as_group(self, ModelFlags).fsdp:
                raise UsageError("--fsdp cannot shard 4-bit weights. Leave out --fsdp or --load_in_4bit.")
        if adapter := named_adapter(self):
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
        adapter = named_adapter(self) if self.lora_r else None
        shape = {"lora_alpha": self.lora_alpha, "lora_dropout": self.lora_dropout, "use_rslora": self.use_rslora}
        for name, value in shape.items():
            if adapter and name in given and value != adapter.get(name):
                raise UsageError(
                    f"--{name} has no effect when an adapter goes on training, because it has its own: "
                    f"{adapter.get(name)}. Leave it out."
                )
        if self.lora_dropout and as_group(self, ModelFlags).disable_dropout:
            if "lora_dropout" in given:
                cause = "with --disable_dropout" if "disable_dropout" in given else "here, as dropout is off"
                raise UsageError(
                    f"--lora_dropout has no effect {cause}. Leave it out, or give --disable_dropout false. To continue "
                    "a run that began with it, give --config RUN/run.yaml instead."
                )
            if self.lora_dropout != LoraFlags.lora_dropout:
                say(f"disable_dropout is on, so this run trains without its lora_dropout of {self.lora_dropout}.")


def named_adapter(args: LoraFlags) -> dict[str, Any] | None:
    """Return the config of the adapter that the flags name in place of a model, if they do."""
    return adapter_at(as_group(args, ModelFlags).starting_weights())


def trains_adapters(args: Flags) -> bool:
    return isinstance(args, LoraFlags) and args.lora_r > 0
