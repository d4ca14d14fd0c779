"""Load stock transformers classes with plain errors, and apply the model flags to them."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from rawloop.adapters import MODEL_CONFIG
from rawloop.distributed import repeated_blocks
from rawloop.errors import UsageError, import_extra, is_rank_zero, say
from rawloop.run.adapter_folders import adapter_at, base_of, load_own_tensors, merge_into
from rawloop.run.flags import DataFlags, ModelFlags, OptimizerFlags, RecipeFlags
from rawloop.run.model_identity import warn_if_damaged
from rawloop.run.weights import adapt_to_config, config_to_load, redraw_new_weights, shares_a_class, without_load_report

# Otherwise each switch between training and evaluation may fetch code from the hub, and on XLA fails.
WITHOUT_HUB_KERNELS = {"use_kernels": False}


def load_or_blame(load: Callable[[str], Any], name: str, flag: str) -> Any:
    """Call `load` on a hub name or a folder, and blame `flag` if that fails."""
    path = Path(name).expanduser()
    if not name or (not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1)):
        raise UsageError(f"--{flag}: no such folder: {name}")
    try:
        return load(str(path) if path.exists() else name)
    except Exception as error:  # the hub, safetensors, tokenizers and diffusers each raise their own kinds
        reason = " ".join(str(error).splitlines()[:2])
        raise UsageError(f"--{flag}: cannot load {name}: {reason}") from None


def load_named(auto_class: Any, name: str, flag: str, **options: Any) -> Any:
    """Call `auto_class.from_pretrained` on a hub name or a folder, and blame `flag` if that fails."""
    transformers.logging.disable_progress_bar()
    if not is_rank_zero():
        transformers.logging.set_verbosity_error()
    path = Path(name).expanduser()
    if adapter := adapter_at(name):
        return _load_through_adapter(auto_class, adapter, flag, **options)
    options.pop("keep_adapter", None)
    if name and path.exists() and flag not in ("tokenizer_name", "config_name") and not (path / "config.json").exists():
        hint = f" Did you mean {path / 'model'}?" if (path / "model" / "config.json").exists() else ""
        raise UsageError(f"--{flag}: {name} is not a folder with a config.json.{hint}")
    if auto_class.__name__.startswith("AutoModel"):
        if options.get("dtype") == "auto":  # the files' own type, which a config may misstate
            config = options.get("config") or load_named(
                transformers.AutoConfig, name, flag, revision=options.get("revision")
            )
            options["config"] = copy.deepcopy(config)
            options["config"].dtype = None
        options |= WITHOUT_HUB_KERNELS
        if name and is_rank_zero():
            warn_if_damaged(path)
    load = _load_tokenizer if auto_class is transformers.AutoTokenizer else auto_class.from_pretrained
    return load_or_blame(partial(load, **options), name, flag)


def _load_through_adapter(auto_class: Any, adapter: dict[str, Any], flag: str, **options: Any) -> Any:
    """Load what the adapter's folder has from there, and the rest from its base. A model gets the adapter merged in.

    With `keep_adapter` that is left to `add_lora`, which goes on training it.
    """
    folder, (base, revision), keep = adapter["folder"], base_of(adapter), options.pop("keep_adapter", False)
    from_base = partial(load_named, name=base, flag=f"{flag} {folder}: its base", revision=revision)
    options.pop("revision", None)
    if auto_class is transformers.AutoConfig and (folder / MODEL_CONFIG).exists():
        return load_or_blame(auto_class.from_pretrained, str(folder / MODEL_CONFIG), flag)
    if not auto_class.__name__.startswith("AutoModel"):
        if auto_class is not transformers.AutoConfig and (folder / "tokenizer_config.json").exists():
            return load_or_blame(partial(auto_class.from_pretrained, **options), str(folder), flag)
        return from_base(auto_class, **options)

    warn_if_damaged(folder)
    wanted = copy.deepcopy(options.pop("config", None) or load_named(transformers.AutoConfig, str(folder), flag))
    own_config, text = from_base(transformers.AutoConfig), wanted.get_text_config()
    wanted.dtype = own_config.dtype
    if text.vocab_size > own_config.get_text_config().vocab_size:  # the adapter has rows for added tokens
        wanted.wanted_vocab_size, text.vocab_size = text.vocab_size, own_config.get_text_config().vocab_size
    wants_report = options.pop("output_loading_info", False)
    options |= {"config": config_to_load(wanted, None), "ignore_mismatched_sizes": True, "output_loading_info": True}
    if not keep:
        options["dtype"] = torch.float32  # in 16 bits, merging would round away much of the adapter
    with without_load_report():
        model, report = from_base(auto_class, **options)
    adapt_to_config(model, wanted)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    loaded = load_own_tensors(model, folder)
    report["missing_keys"] = set(report["missing_keys"]) - loaded
    report["mismatched_keys"] = [item for item in report["mismatched_keys"] if item[0] not in loaded]
    if keep:
        model.adapter_folder = folder
    else:
        model = merge_into(model, folder)
    return (model, report) if wants_report else model


def load_options(args: Any) -> dict[str, Any]:
    """Return how the flags want the weights loaded, for `load_decoder` and `new_or_pretrained`.

    For FSDP and for LoRA they stay in the type that they are stored in, and so stay mapped from their file. `shard` or
    `add_lora` then converts only what this rank needs.
    """
    has_lora = bool(getattr(args, "lora_r", 0))
    is_mapped = args.model_name_or_path and (args.fsdp or has_lora)
    return {"dtype": "auto" if is_mapped else torch.float32, "keep_adapter": has_lora}


def from_pretrained(auto_class: Any, args: ModelFlags, **options: Any) -> Any:
    """Load the config, tokenizer, processor or model that the flags name."""
    kinds = {"AutoConfig": "config_name", "AutoTokenizer": "tokenizer_name", "AutoProcessor": "tokenizer_name"}
    flag = kinds.get(auto_class.__name__)
    if flag is None and getattr(args, "config_name", None):
        options = {"config": from_pretrained(transformers.AutoConfig, args)} | options
    if flag and (name := getattr(args, flag, None)):
        return load_named(auto_class, name, flag, **options)
    return load_named(auto_class, str(args.model_name_or_path), "model_name_or_path", revision=args.revision, **options)


def _load_tokenizer(name: str, **options: Any) -> Any:
    """Without a tokenizer_config.json, as for KoGPT2, `AutoTokenizer` assumes the special tokens of the model's family.

    If the model has no room for those, the tokenizer is read as it stands, with the tokens that the config names.
    """
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    added = sorted(tokenizer.added_tokens_decoder)
    has_family = type(tokenizer) is not transformers.PreTrainedTokenizerFast
    if not (has_family and added and added[-1] == len(tokenizer) - 1) or get_tokenizer_config(name, **options):
        return tokenizer
    config = transformers.AutoConfig.from_pretrained(name, **options).get_text_config()
    if added[-1] < config.vocab_size:
        return tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, **options)
    for role in ("bos", "eos", "pad"):
        if isinstance(number := getattr(config, f"{role}_token_id", None), int) and number < len(tokenizer):
            tokenizer.add_special_tokens({f"{role}_token": tokenizer.convert_ids_to_tokens(number)})
    say(f"{name} has no tokenizer_config.json. The special tokens are its config's: {tokenizer.special_tokens_map}")
    return tokenizer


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
    model, untrained = load_weights(
        auto_class, args.model_name_or_path, config, revision=args.revision, dtype=dtype, keep_adapter=keep_adapter
    )
    if not has_checkpoint:
        report_untrained(untrained, will_train=args.do_train)
    return model


def load_weights(
    auto_class: Any,
    name: str | None,
    config: Any,
    *,
    revision: str | None = None,
    dtype: Any = torch.float32,
    keep_adapter: bool = False,
) -> tuple[Any, list[str]]:
    """Return the named model or a random one, and the names of the tensors that a named one had no values for."""
    transformers.logging.disable_progress_bar()
    if name is None:
        model = auto_class.from_config(config_to_load(config, None), dtype=torch.float32 if dtype == "auto" else dtype)
        adapt_to_config(model, config)
        return model, []
    load = partial(load_named, name=name, flag="model_name_or_path", revision=revision)
    classes = load(transformers.AutoConfig).id2label if auto_class.__name__.endswith("Classification") else None
    if classes and classes[0] != "LABEL_0" and not shares_a_class(classes, config.id2label):
        if len(classes) == len(config.id2label):
            pairs = ", ".join(f"{classes[at]} as {label}" for at, label in config.id2label.items())
            say(f"warning: no class has a name that the model knows, so its head is kept by position: {pairs}")
        classes = None
    options = {
        "dtype": dtype,
        "keep_adapter": keep_adapter,
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
    }
    stored = config_to_load(config, classes if classes and classes[0] != "LABEL_0" else None)
    seed = torch.get_rng_state()
    with without_load_report():
        model, report = load(auto_class, config=stored, **options)
    adapt_to_config(model, config)
    model.new_tensors = sorted({*report["missing_keys"], *(item[0] for item in report["mismatched_keys"])})
    if config.dtype in (torch.bfloat16, torch.float16):
        torch.set_rng_state(seed)
        redraw_new_weights(model, config.dtype)
    return model, model.new_tensors


def report_untrained(names: list[str], *, will_train: bool) -> None:
    if names and not will_train:
        raise UsageError(f"--model_name_or_path has no trained {names[0]}, so there is nothing to evaluate.")
    if names:
        say(f"{len(names)} tensor(s) start from random values: {', '.join(names[:6])}")


def scratch_heads(width: int) -> int:
    return width // 64 if width % 64 == 0 else 1


def positions_of(config: Any) -> int:
    """Return the longest row that the model can read."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    # The RoBERTa family counts positions from after its padding token.
    return positions - 2 * (config.model_type in ("roberta", "xlm-roberta", "camembert"))


def length_limit(args: DataFlags, config: Any, default: int) -> int:
    """Return `max_length`, or else `default`, within the positions that the model has."""
    positions = positions_of(config)
    if args.max_length is not None and args.max_length > positions:
        raise UsageError(f"--max_length is {args.max_length}, but this model has only {positions} positions.")
    return args.max_length or min(default, positions)


def apply_model_flags(model: Any, args: ModelFlags) -> None:
    """Put the model in training mode, with dropout, checkpointing and compilation as the flags ask."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False  # one that the user's own code loaded
    model.train()
    for module in model.modules():
        # Set on the modules, not in the config, so that the export keeps its own dropout.
        for name, value in list(vars(module).items()):
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.modules.dropout._DropoutNd))
            if args.disable_dropout and is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            # Padding that follows a causal row needs no mask, and looking for it would wait for the device.
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
        if args.fsdp and vars(module).get("layerdrop"):
            raise UsageError("This model skips layers at random, which hangs --fsdp. Add --disable_dropout.")
    if args.gradient_checkpointing:
        _recompute(model, getattr(args, "recompute_share", None))
    if getattr(args, "allow_tf32", False) and torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
    if getattr(args, "torch_compile", False):
        for block in repeated_blocks(model):
            block.compile(dynamic=True)


def _recompute(model: Any, share: float | None) -> None:
    """Turn on activation checkpointing for the first `share` of the layers.

    The last layers are the ones to spare, because the backward pass frees their activations first.
    """
    blocks = repeated_blocks(model)
    spared = set(blocks[len(blocks) if share is None else round(share * len(blocks)) :])
    if hasattr(model, "enable_gradient_checkpointing"):  # diffusers
        run = partial(checkpoint, use_reentrant=False)
        model.enable_gradient_checkpointing(
            lambda block, *inputs: block(*inputs) if block in spared else run(block, *inputs)
        )
        return
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UsageError(f"--gradient_checkpointing: {type(model).__name__} does not support it.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # it would send the backward pass through frozen parts
    modules: list[Any] = [module for block in spared for module in block.modules()]
    for module in modules:
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False


def build_optimizer(groups: list[dict[str, Any]], args: OptimizerFlags) -> torch.optim.Optimizer:
    """For recipes copied from 0.1; newer ones build their own. Its rate is 0 until the loop sets it."""
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    options: dict[str, Any] = {"lr": 0.0, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "adamw_8bit":
        return import_extra("bitsandbytes", "--optim adamw_8bit").optim.AdamW8bit(groups, **options)
    return torch.optim.AdamW(groups, fused=groups[0]["params"][0].device.type != "xla", **options)
