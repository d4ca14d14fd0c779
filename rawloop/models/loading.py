"""Load stock transformers classes from a hub name, a folder or an adapter's folder, with plain errors."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from rawloop.checkpoint.adapters import MODEL_CONFIG
from rawloop.checkpoint.config_file import quietly
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.models.adapter_folders import adapter_at, base_of, load_own_tensors, merge_into
from rawloop.models.fingerprint import refuse_damaged
from rawloop.models.lazy_experts import stack_later
from rawloop.models.resizing import adapt_to_config, classes_to_match, config_to_load, redraw_new_weights, vocabulary_of

# Otherwise each switch between training and evaluation may fetch code from the hub, and on XLA fails.
WITHOUT_HUB_KERNELS = {"use_kernels": False}
TO_SHARD = "to_shard"  # as a `dtype`: "auto", and experts stay in their files until `shard` takes this rank's
WITH_REPORT: dict[str, Any] = {"ignore_mismatched_sizes": True, "output_loading_info": True}


def load_or_blame(load: Callable[[str], Any], name: str, flag: str) -> Any:
    """Call `load` on a hub name or a folder, and blame `flag` if that fails."""
    path = Path(name).expanduser()
    if not name or (not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1)):
        raise UsageError(f"--{flag}: no such folder: {name}")
    try:
        return load(str(path) if path.exists() else name)
    except Exception as error:  # the hub, safetensors, tokenizers and diffusers each raise their own kinds
        reason = " ".join(str(error).strip().splitlines()[:2]).partition(" Model type should be one of")[0]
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
    is_for_shards = options.get("dtype") == TO_SHARD
    if auto_class.__name__.startswith("AutoModel"):
        revision = options.get("revision")
        config = options.get("config") or load_named(transformers.AutoConfig, name, flag, revision=revision)
        if auto_class is transformers.AutoModelForCausalLM and _has_only_a_picture_class(config):
            auto_class = transformers.AutoModelForImageTextToText
        if options.get("dtype") in ("auto", TO_SHARD):  # the files' own type, which a config may misstate
            options |= {"config": copy.deepcopy(config), "dtype": "auto"}
            options["config"].dtype = None
        options |= WITHOUT_HUB_KERNELS
        if name:
            refuse_damaged(path)
    load = _load_tokenizer if auto_class is transformers.AutoTokenizer else auto_class.from_pretrained
    with stack_later() if is_for_shards else nullcontext():
        return load_or_blame(partial(load, **options), name, flag)


def _has_only_a_picture_class(config: Any) -> bool:
    """Mistral 3 has no class for text alone, but the one that reads pictures also runs without any."""
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return sees and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _load_through_adapter(auto_class: Any, adapter: dict[str, Any], flag: str, **options: Any) -> Any:
    """Load what the adapter's folder has from there, and the rest from its base. A model gets the adapter merged in.

    With `keep_adapter` that is left to `add_adapters`, which goes on training it.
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

    refuse_damaged(folder)
    wanted = copy.deepcopy(options.pop("config", None) or load_named(transformers.AutoConfig, str(folder), flag))
    own_config = from_base(transformers.AutoConfig)
    wanted.dtype = own_config.dtype
    wants_report = options.pop("output_loading_info", False)
    options |= {"config": config_to_load(wanted, own_config, None), **WITH_REPORT}
    if not keep:
        options["dtype"] = torch.float32  # in 16 bits, merging would round away much of the adapter
    with quietly():
        model, report = from_base(auto_class, **options)
    adapt_to_config(model, wanted)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    loaded = load_own_tensors(model, folder)
    report["missing_keys"] = set(report["missing_keys"]) - loaded
    report["mismatched_keys"] = [item for item in report["mismatched_keys"] if item[0] not in loaded]
    if not keep:
        model = merge_into(model, folder)
    return (model, report) if wants_report else model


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


def load_model(
    auto_class: Any,
    name: str | None,
    config: Any,
    *,
    revision: str | None = None,
    dtype: Any = torch.float32,
    keep_adapter: bool = False,
    may_be_new: bool = True,
    flag: str = "model_name_or_path",
) -> Any:
    """Return the named model, or a random one if `name` is None. Seed torch first.

    It gets the vocabulary and the classes that `config` has, or keeps its own if that is None. A tensor that the files
    lack starts from random values, or without `may_be_new` is an error. An adapter is merged in, unless `keep_adapter`
    leaves it for `add_adapters`. An error blames `flag`.
    """
    transformers.logging.disable_progress_bar()
    if name is None:
        dtype = torch.float32 if dtype in ("auto", TO_SHARD) else dtype
        return auto_class.from_config(copy.deepcopy(config), dtype=dtype)
    load = partial(load_named, name=name, flag=flag, revision=revision)
    stored = load(transformers.AutoConfig)
    config = stored if config is None else config
    classes = stored.id2label if auto_class.__name__.endswith("Classification") else None
    fitting = config_to_load(config, stored, classes and classes_to_match(classes, config.id2label, may_be_new))
    seed = torch.get_rng_state()
    with quietly():
        model, report = load(auto_class, config=fitting, dtype=dtype, keep_adapter=keep_adapter, **WITH_REPORT)
    adapt_to_config(model, config)
    new = _new_tensors(report)
    if config.dtype in (torch.bfloat16, torch.float16):
        torch.set_rng_state(seed)
        redraw_new_weights(model, new, vocabulary_of(stored), config.dtype)
    if new and not may_be_new:
        raise UsageError(
            f"--{flag} has no trained {new[0]}, so there is nothing to evaluate. Is it another kind of model?"
        )
    if new:
        say(f"{name} lacks {len(new)} tensor(s), which start from random values: {', '.join(new[:6])}")
    return model


def absent_from_base(model: Any, revision: str | None) -> tuple[list[str], range]:
    """Return what a model has beyond the files that it came from: tensors by name, and the rows of added tokens."""
    name = getattr(model, "name_or_path", None)
    if not (name and isinstance(model, transformers.PreTrainedModel)):
        return list(getattr(model, "widened_tensors", ())), range(0)  # such a model says so itself
    load = partial(load_named, name=name, flag="model_name_or_path", revision=revision)
    stored = load(transformers.AutoConfig)
    added = range(vocabulary_of(stored), vocabulary_of(model.config))
    if getattr(model, "is_loaded_in_4bit", False):  # such files cannot be read without their values
        return [], added
    options = {"config": config_to_load(model.config, stored, None), "device_map": "meta", **WITHOUT_HUB_KERNELS}
    with quietly(), torch.random.fork_rng([]):  # on the meta device, only names and shapes are read
        _, report = load(type(model), **options, **WITH_REPORT)
    return _new_tensors(report), added


def _new_tensors(report: dict[str, Any]) -> list[str]:
    return sorted({*report["missing_keys"], *(item[0] for item in report["mismatched_keys"])})


def scratch_heads(width: int) -> int:
    return width // 64 if width % 64 == 0 else 1


def positions_of(config: Any) -> int:
    """Return the longest row that the model can read."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    # The RoBERTa family counts positions from after its padding token.
    return positions - 2 * (config.model_type in ("roberta", "xlm-roberta", "camembert"))
