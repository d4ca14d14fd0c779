"""The model that a recipe's flags name, loaded and set up as they ask."""

from typing import Any

import torch
import transformers

from rawloop.errors import UsageError
from rawloop.models import loading
from rawloop.models.decoder import set_stop_tokens
from rawloop.models.experts import autocast_experts
from rawloop.models.loading import load_named, positions_of
from rawloop.models.merging import convert_for_training
from rawloop.models.probes import refuse_non_causal
from rawloop.models.training_mode import compile_blocks, recompute_layers, start_training
from rawloop.run.compiling import compiles_layers
from rawloop.run.flags import DataFlags, ModelFlags, PrecisionFlags, RecipeFlags
from rawloop.run.lora import add_lora, add_lora_to_trained_base
from rawloop.run.lora_flags import LoraFlags, trains_adapters
from rawloop.run.plan import Plan


def load_options(args: ModelFlags) -> dict[str, Any]:
    """Return how the flags want the weights loaded, for `load_decoder` and `new_or_pretrained`.

    For FSDP and for LoRA they stay in the type that they are stored in, and so stay mapped from their file. `shard` or
    `add_lora` then converts only what this rank needs.
    """
    dtype: Any = torch.float32
    if args.model_name_or_path and args.fsdp:
        dtype = loading.TO_SHARD
    elif args.model_name_or_path and trains_adapters(args):
        dtype = "auto"
    return {"dtype": dtype, "keep_adapter": trains_adapters(args)}


def load_model(
    auto_class: Any,
    args: RecipeFlags,
    plan: Plan,
    config: Any,
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    weights_dtype: torch.dtype | None = None,
    train_base: bool = False,
) -> Any:
    """Return the model that the flags name, or a new one, with LoRA if they ask for it, and in training mode.

    `dtype` is the type that the loop computes in. The model is the same on every rank. Its weights are loaded in
    `weights_dtype`, or by default as `load_options` says. With `train_base`, LoRA freezes nothing, as LOMO needs.
    """
    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    options = load_options(args)
    if weights_dtype is not None:
        options["dtype"] = weights_dtype
    model = new_or_pretrained(auto_class, args, config, has_checkpoint=bool(plan.checkpoint), **options)
    if model.can_generate() and not config.is_encoder_decoder:
        refuse_non_causal(model)
        set_stop_tokens(model, config, tokenizer)
    if isinstance(args, LoraFlags) and train_base:
        add_lora_to_trained_base(model, args, plan=plan)
    elif isinstance(args, LoraFlags):
        add_lora(model, args, device, dtype, plan=plan)
    apply_model_flags(model, args)
    return model


def load_frozen(
    name: str | None,
    args: RecipeFlags,
    config: Any,
    tokenizer: Any,
    dtype: torch.dtype,
    *,
    revision: str | None = None,
    flag: str = "model_name_or_path",
) -> Any:
    """Return a causal language model that is only run, such as a reference or a teacher, in evaluation mode.

    `dtype` is the type that the loop computes in. If that has 16 bits, matrices that are stored in 16 bits stay so.
    With `config` and `tokenizer` as None, the model is loaded just as it is stored. An error blames `flag`.
    """
    torch.manual_seed(args.seed)  # new weights, such as rows for added tokens, must be the same on every rank
    load_as: Any = torch.float32 if dtype == torch.float32 else "auto"
    if args.fsdp:
        load_as = loading.TO_SHARD
    options: dict[str, Any] = {"revision": revision, "dtype": load_as, "flag": flag}
    model = loading.load_model(transformers.AutoModelForCausalLM, name, config, may_be_new=False, **options)
    model.requires_grad_(False).eval()
    if not args.fsdp:  # `shard` converts each rank's own rows
        convert_for_training(model, dtype)
    try:
        refuse_non_causal(model)
    except UsageError as error:
        raise UsageError(f"--{flag}: {error}") from None
    if tokenizer is not None:
        set_stop_tokens(model, config, tokenizer)
    autocast_experts(model)
    if compiles_layers(args):
        compile_blocks(model)
    return model


def new_or_pretrained(
    auto_class: Any,
    args: RecipeFlags,
    config: Any,
    *,
    has_checkpoint: bool = False,
    dtype: Any = torch.float32,
    keep_adapter: bool = False,
) -> Any:
    """Return the named model, or a random one if the flags name none. Seed torch first."""
    options = {"dtype": dtype, "keep_adapter": keep_adapter, "may_be_new": args.do_train or has_checkpoint}
    return loading.load_model(auto_class, args.model_name_or_path, config, revision=args.revision, **options)


def from_pretrained(auto_class: Any, args: ModelFlags, **options: Any) -> Any:
    """Load the config, tokenizer, processor or model that the flags name."""
    config_name = args.config_name if isinstance(args, RecipeFlags) else None
    tokenizer_name = args.tokenizer_name if isinstance(args, RecipeFlags) else None
    if auto_class.__name__ in ("AutoTokenizer", "AutoProcessor"):
        if tokenizer_name:
            return load_named(auto_class, tokenizer_name, "tokenizer_name", **options)
    elif config_name:
        if auto_class.__name__ == "AutoConfig":
            return load_named(auto_class, config_name, "config_name", **options)
        options = {"config": from_pretrained(transformers.AutoConfig, args)} | options
    return load_named(auto_class, str(args.model_name_or_path), "model_name_or_path", revision=args.revision, **options)


def length_limit(args: DataFlags, config: Any, default: int) -> int:
    """Return `max_length`, or else `default`, within the positions that the model has."""
    positions = positions_of(config)
    if args.max_length is not None and args.max_length > positions:
        raise UsageError(f"--max_length is {args.max_length}, but this model has only {positions} positions.")
    return args.max_length or min(default, positions)


def apply_model_flags(model: Any, args: ModelFlags) -> None:
    """Put the model in training mode, with dropout, checkpointing and compilation as the flags ask."""
    start_training(model, dropout=not args.disable_dropout)
    if args.fsdp and any(vars(module).get("layerdrop") for module in model.modules()):
        raise UsageError("This model skips layers at random, which hangs --fsdp. Add --disable_dropout.")
    if args.gradient_checkpointing:
        recompute_layers(model, args.recompute_share, offload=args.activation_offloading)
    if isinstance(args, PrecisionFlags) and args.allow_tf32 and torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
    if compiles_layers(args):
        compile_blocks(model)
