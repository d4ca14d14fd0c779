"""LoRA and QLoRA through PEFT: their flags, and putting the adapters into a model."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError, import_extra, say
from rawloop.run.adapter_folders import adapter_at, attach, stored_config
from rawloop.run.flags import Flags, UsualRate, refuse_unused
from rawloop.run.model_identity import describe_model
from rawloop.run.settings import flag

SHAPE_FLAGS = ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "use_rslora")
TASK_TYPES = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}


@dataclass
class LoraFlags(Flags):
    """The flags for LoRA and QLoRA."""

    lora_r: int = flag(0, "Freeze the model, and train LoRA adapters of this rank; 0 for none.", fixed=True, low=0)
    lora_alpha: float = flag(32.0, "An adapter's output is scaled by this over the rank.", fixed=True, low=1e-9)
    lora_dropout: float = flag(0.05, "Dropout on each adapter's input.", fixed=True, low=0, high=0.99)
    lora_target_modules: tuple[str, ...] = flag((), "By default every linear layer but the head.", fixed=True)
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
        if adapter := adapter_at(getattr(args, "pretrained_transformer_path", None) or args.model_name_or_path):
            refuse_unused(self, "when an adapter goes on training, because it has its own", *SHAPE_FLAGS)
            if adapter.get("r") != self.lora_r:
                raise UsageError(
                    f"--lora_r is {self.lora_r}, but the adapter in {adapter['folder']} has rank {adapter.get('r')}."
                    " Give that rank to go on training it, or name the merged model to begin a new adapter."
                )


def add_lora(model: Any, args: Any, device: torch.device, dtype: torch.dtype) -> None:
    """If the flags ask for LoRA, freeze the model and put PEFT's adapters into it, in place.

    `dtype` is the type that the loop computes in. The model keeps its class. Frozen layers get no adapter.
    """
    if args.lora_r:
        from rawloop.run.lean_lora import make_lean

        config = _lora_config(model, args)
        if args.load_in_4bit:
            _quantise(model, device, dtype)
        _inject(model, config, args)
        make_lean(model)
        # Under FSDP, `shard` converts each rank's own rows. A frozen matrix that is stored in `dtype` needs no copy.
        for weight in () if args.fsdp else model.parameters():
            if weight.is_floating_point() and (weight.requires_grad or weight.dtype != dtype or weight.ndim < 2):
                weight.data = weight.data.float()
    sizes = [(_count(weight), weight.requires_grad) for weight in model.parameters()]
    trained, total = sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)
    say(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")


def add_lora_to_trained_base(model: Any, args: Any) -> list[str]:
    """As `add_lora`, for LOMO: the base goes on being trained, in its own type. Return the adapters' names."""
    if not args.lora_r:
        return []
    refuse_unused(args, "when the base is trained too", "lora_modules_to_save")
    base, config = set(model.parameters()), _lora_config(model, args)
    config.modules_to_save = config.trainable_token_indices = None
    _inject(model, config, args)
    model.requires_grad_(True)
    return [name for name, weight in model.named_parameters() if weight not in base]


def _count(weight: Any) -> int:
    return weight.quant_state.shape.numel() if hasattr(weight, "quant_state") else weight.numel()


def _lora_config(model: Any, args: Any) -> Any:
    from peft import LoraConfig

    names = [name for name, _ in model.named_modules()]
    for option in ("lora_target_modules", "lora_modules_to_save"):  # PEFT would pass over a misspelt one among several
        for wanted in set(getattr(args, option)) - {"all-linear"}:
            if not any(f".{name}".endswith(f".{wanted}") for name in names):
                leaves = {name.rpartition(".")[2] for name, part in model.named_modules() if hasattr(part, "weight")}
                raise UsageError(f"--{option}: the model has no {wanted}. It has {', '.join(sorted(leaves))}.")
    if hasattr(model, "adapter_folder"):
        config = stored_config(model.adapter_folder)
    else:
        targets = [name for name in args.lora_target_modules if name != "all-linear"]
        frozen = [name for name, layer in model.named_modules() if _is_linear(layer) and not layer.weight.requires_grad]
        options = {"lora_alpha": args.lora_alpha, "lora_dropout": args.lora_dropout, "use_rslora": args.use_rslora}
        config = LoraConfig(
            r=args.lora_r, target_modules=targets or "all-linear", exclude_modules=frozen or None, **options
        )

    kind = type(model).__name__
    config.task_type = next((task for ending, task in TASK_TYPES.items() if kind.endswith(ending)), None)
    new = {name.rpartition(".")[0] for name in getattr(model, "new_tensors", ())}
    if config.task_type:
        heads = {name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]}
        new = heads | {name for name in new if name.partition(".")[0] not in heads}
    elif hasattr(model, "can_generate") and model.can_generate():
        config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config.modules_to_save = sorted({*(config.modules_to_save or ()), *args.lora_modules_to_save, *new}) or None
    _train_new_tokens(model, config)
    return config


def _train_new_tokens(model: Any, config: Any) -> None:
    if not hasattr(model, "get_input_embeddings"):
        return
    layers = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    names = [name for name, layer in model.named_modules() if layer in layers]
    is_tied = len({id(layer.weight) for layer in layers}) < len(layers)
    whole = [name for name in names if name.endswith(tuple(config.modules_to_save or ()))]
    if whole and is_tied:
        config.ensure_weight_tying = True
    elif hasattr(model, "vocabulary_growth"):
        if config.trainable_token_indices is None:
            rows = [*range(*model.vocabulary_growth)]
            config.trainable_token_indices = rows if is_tied else {name: rows for name in names if name not in whole}
        elif model.vocabulary_growth[0] > min(_token_rows(config)):
            raise UsageError(
                "This adapter has new tokens already, and cannot take more. Name the merged model instead."
            )


def _token_rows(config: Any) -> list[int]:
    indices = config.trainable_token_indices
    return [row for rows in indices.values() for row in rows] if isinstance(indices, dict) else indices


def _inject(model: Any, config: Any, args: Any) -> None:
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer

    name = getattr(getattr(model, "config", None), "_name_or_path", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to|Model has `tie_word_embeddings")
        if hasattr(model, "adapter_folder"):
            attach(model, config, model.adapter_folder)
            return
        try:
            get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            raise UsageError(f"--lora_target_modules or --lora_modules_to_save: {error}") from None
    if name:  # so that the adapter finds this very base again, from any folder
        is_folder = os.path.exists(name)
        model.peft_config["default"].base_model_name_or_path = os.path.abspath(name) if is_folder else name
        model.peft_config["default"].revision = None if is_folder else describe_model(name, args.revision).get("commit")
    # PEFT rounds new adapters to the base's type. Drawn again, they do not depend on how the base was loaded.
    torch.manual_seed(args.seed)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.reset_lora_parameters("default", True)


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def _quantise(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Turn the linear layers of every block into NF4, one at a time, and move the model to the device."""
    layers = import_extra("bitsandbytes", "--load_in_4bit").nn
    parents: list[Any] = [module for block in repeated_blocks(model) for module in block.modules()]
    for parent in parents:
        for name, old in [(name, child) for name, child in parent.named_children() if _is_linear(child)]:
            if "router" in name or name == "gate":  # a mixture of experts reads this weight directly
                continue
            is_transposed = type(old) is not nn.Linear
            matrix = old.weight.data.T if is_transposed else old.weight.data
            new = layers.Linear4bit(*matrix.shape[::-1], old.bias is not None, dtype, quant_type="nf4", device="meta")
            new.weight = layers.Params4bit(matrix.contiguous(), False, quant_type="nf4", module=new).to(device)
            new.bias = old.bias
            # This is still mapped from its file, so it costs no memory. The export merges the adapter into it.
            new.unquantised, new.was_transposed = old.weight.data, is_transposed
            # Otherwise an evaluation would repack the weights into a form that has no backward.
            new.support_avx512bf16_for_cpu = False
            setattr(parent, name, new)
    model.is_loaded_in_4bit = True  # which tells PEFT
    model.to(device)
