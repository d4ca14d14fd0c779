"""The model card of an export. People publish it, so it holds only the numbers and choices that are listed here."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from rawloop.checkpoint.adapters import ADAPTER_CONFIG, MODEL_CONFIG
from rawloop.checkpoint.config_file import read_json
from rawloop.checkpoint.manifest import CARD, MANIFEST, changes, rewrite
from rawloop.checkpoint.saving import as_json
from rawloop.export.base_files import MODULES
from rawloop.models.resizing import vocabulary_of
from rawloop.version import __version__

RESULTS_HEADING = "\n## Final metrics\n"
NUMBERS = (
    *("total_steps", "warmup", "global_batch_size", "max_length", "seed", "disable_dropout", "learning_rate"),
    *("min_lr_ratio", "decay_ratio", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("beta", "simpo_gamma", "num_generations", "max_new_tokens", "temperature", "max_turns"),
    *("label_smoothing_factor", "director_gamma_train", "scale"),
)
LORA_NUMBERS = ("lora_r", "lora_alpha", "lora_dropout", "use_rslora", "load_in_4bit")
SCRATCH_NUMBERS = ("scratch_width", "scratch_layers", "scratch_dropout", "scratch_vocab_size")
# A user's script could put any text in one of these settings, so only the listed values are published.
CHOICES = {
    "optim": ("adamw", "adamw_8bit", "sgd", "muon", "lomo", "adalomo"),
    "lr_scheduler_type": ("linear", "cosine", "constant", "constant_with_warmup", "warmup_stable_decay"),
    "mixed_precision": ("auto", "no", "bf16", "fp16"),
    "loss_type": ("sigmoid", "ipo", "simpo"),
    "control_strings": ("auto", "text", "tokens"),
}
METRICS = (
    *("loss", "perplexity", "accuracy", "f1", "macro_f1", "span_f1", "entity_f1", "margin", "reward", "length", "cut"),
    *("turns", "tool_calls", "tool_errors", "kl", "student_loss", "agreement", "lm_loss", "class_loss", "norm_loss"),
    *("exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL", "recall_at_1", "recall_at_10", "mrr"),
)
TASKS = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}


def card_text(
    model: Any,
    base: str | None,
    revision: str | None,
    settings: Mapping[str, Any],
    *,
    adapter: bool,
    recipe: str | None = None,
) -> str:
    """Return the card, in the hub's format, of a model or of its adapter. Its metrics come later.

    `base` is named only with its `revision`, the commit that shows it to be a model of the hub and no local folder.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__} & {"transformers", "diffusers"}
    is_on_hub = bool(base and revision)
    header = {
        "library_name": "peft" if adapter else min(libraries, default=None),
        "pipeline_tag": next((task for ending, task in TASKS.items() if type(model).__name__.endswith(ending)), None),
        "base_model": base if is_on_hub else None,
        "base_model_relation": is_on_hub and ("adapter" if adapter else "finetune"),
        "tags": ["rawloop"],
    }
    origin = f"from `{base}`" if is_on_hub else "from a local model" if base else "from scratch"
    shown: dict[str, Any] = {"recipe": recipe} if recipe else {}
    shown |= {"base": base, "revision": revision} if is_on_hub else {}
    shown |= {name: settings[name] for name, choices in CHOICES.items() if settings.get(name) in choices}
    shown |= _numbers(settings, NUMBERS)
    shown |= _numbers(settings, LORA_NUMBERS) if settings.get("lora_r") else {}
    shown |= {} if base else _numbers(settings, SCRATCH_NUMBERS)
    return (
        f"---\n{yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)}---\n\n"
        f"# {'An adapter' if adapter else 'A model'} trained {origin}\n\n"
        f"It was trained with rawloop {__version__}, which is not needed to load it.\n\n"
        f"## Settings\n{_as_code(shown)}"
    )


def loading_text(folder: Path, model: Any, base: Path | None) -> str:
    """Return the code that loads the export in `folder`, or nothing if its class is not one of a library's."""
    config = read_json(folder / "config.json") or read_json(folder / MODEL_CONFIG)
    library = "diffusers" if "_class_name" in config else "transformers"
    kind = config.get("_class_name") or (config.get("architectures") or [""])[0]
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if not hasattr(sys.modules.get(library), kind) or (is_adapter and library == "diffusers"):
        return ""
    imports, lines = [f"from {library} import {kind}"], [f"model = {kind}.from_pretrained(folder)"]
    if is_adapter:
        head = f", num_labels={model.config.num_labels}, ignore_mismatched_sizes=True" * kind.endswith("Classification")
        size, stored = vocabulary_of(model.config), read_json(base / "config.json") if base else {}
        has_grown = size > (stored.get("text_config") or stored).get("vocab_size", 0)
        imports.insert(0, "from peft import PeftConfig, PeftModel")
        lines = [
            "adapter = PeftConfig.from_pretrained(folder)",
            f"base = {kind}.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision{head})",
            *[f"base.resize_token_embeddings({size})"] * has_grown,
            "model = PeftModel.from_pretrained(base, folder)",
        ]
    if (folder / MODULES).exists() and not is_adapter and model.base_model is model:
        imports, lines = (
            ["from sentence_transformers import SentenceTransformer"],
            ["model = SentenceTransformer(folder)"],
        )
    elif (folder / "tokenizer_config.json").exists():
        imports[-1] += ", AutoTokenizer"
        lines.append("tokenizer = AutoTokenizer.from_pretrained(folder)")
    code = "\n".join([*imports, "", 'folder = "."  # this folder, or its name on the hub', *lines])
    return f"\n## Loading\n\n```python\n{code}\n```\n"


def add_metrics(folder: Path, metrics: Mapping[str, float]) -> None:
    """End an export's card with these metrics. A card that someone has edited is theirs, and is left alone."""
    if (folder / CARD).exists() and not {CARD, MANIFEST} & changes(folder, read_all=False).keys():
        text = (folder / CARD).read_text(encoding="utf-8").partition(RESULTS_HEADING)[0]
        rewrite(folder, CARD, text + metrics_text(metrics))


def metrics_text(metrics: Mapping[str, float]) -> str:
    shown = _numbers(metrics, [f"eval_{name}" for name in METRICS])
    rounded = {name: float(f"{value:.6g}") for name, value in shown.items()}
    return RESULTS_HEADING + _as_code(rounded) if rounded else ""


def _numbers(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    numbers = {name: values[name] for name in names if isinstance(values.get(name), int | float)}
    return as_json(numbers)  # a subclass of float, such as numpy's, would be written with its Python name


def _as_code(values: Mapping[str, Any]) -> str:
    return f"\n```yaml\n{yaml.safe_dump(dict(values), sort_keys=False)}```\n"
