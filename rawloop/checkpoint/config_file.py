"""Word a model's config.json as its base does, so that whatever read the base reads it too.

transformers 5 writes some settings under new names. Older readers pass over those and take defaults, with no error.
"""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Fields = dict[str, Any]
CONFIGS = ("config.json", "model_index.json", "adapter_config.json")
NOT_COMPARED = ("transformers_version", "_name_or_path", "dtype")
OF_THE_BASES_FILES = ("_name_or_path", "transformers_weights", "configuration_files")
ROUNDS = 3  # one change may bring on another, and the last round only checks
# transformers 4's names for `rope_theta`, by model type and then by the kind of layer.
THETA_NAMES = {
    "gpt_neox": {"": "rotary_emb_base"},
    "gemma3_text": {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
}


def files_of(name: str | None, revision: str | None = None) -> Path | None:
    """Return the folder that holds a loaded model's or tokenizer's files. The network is not asked.

    For a model of the hub, the folder's name is its commit.
    """
    if not name:
        return None
    if (path := Path(name).expanduser()).exists():
        return path
    from huggingface_hub import try_to_load_from_cache

    for file in (*CONFIGS, "transformer/config.json", "vae/config.json", "tokenizer_config.json", "tokenizer.json"):
        with suppress(ValueError, OSError):  # not a hub name
            if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(found).parents[file.count("/")]
    return None


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def write_json(path: Path, fields: Fields) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers, where a file is read a second time or new weights are no surprise."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def reword_config(kind: Any, path: Path, base: Path | None) -> None:
    """Replace the config at `path`, of the class `kind`, by the one in `base` with only the differences changed.

    A wording is kept only if the installed transformers reads the same settings from it.
    """

    def as_read(fields: Fields) -> Fields:
        write_json(path, fields)
        with quietly():
            return json.loads(kind.from_pretrained(path).to_json_string(use_diff=False))

    saved = chosen = wanted = read_json(path)
    with suppress(Exception):  # each family checks its config in its own way, and none may cost anyone a checkpoint
        wanted, fields = as_read(saved), _own_part(base, saved["model_type"])
        for _ in range(ROUNDS if fields else 0):
            if not _take_changes(fields, as_read(fields), wanted):
                chosen = fields
                break
    with suppress(Exception):
        if (older := _with_older_names(chosen)) != chosen and _holds(as_read(older), wanted):
            chosen = older
    write_json(path, _with_dtype(chosen, saved.get("dtype")))


def _own_part(base: Path | None, model_type: str) -> Fields:
    """A language model may have been taken out of one that also reads pictures."""
    with suppress(OSError, ValueError):
        whole = read_json(base / "config.json" if base.is_dir() else base) if base else {}
        for fields in (whole, whole.get("text_config") or {}):
            if fields.get("model_type") == model_type:
                return {name: value for name, value in fields.items() if name not in OF_THE_BASES_FILES}
    return {}


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _take_changes(fields: Fields, found: Fields, wanted: Fields) -> bool:
    """Change `fields`, which are read as `found`, wherever that is not as `wanted`. Return whether it was anywhere."""
    differs = False
    for name in sorted({*found, *wanted} - {*NOT_COMPARED}):
        if _is_config(found.get(name)) and _is_config(wanted.get(name)):
            # Some families list the text model's settings at the top.
            part = fields.get(name) or (fields if name == "text_config" else {})
            if _take_changes(part, found[name], wanted[name]):
                differs = True
                fields |= {} if part is fields else {name: part}
        elif found.get(name) != wanted.get(name):
            differs = True
            fields |= {name: wanted.get(name)}
            if name not in wanted:
                del fields[name]
            if name == "id2label":
                fields.pop("num_labels", None)
    return differs


def _holds(found: Fields, wanted: Fields) -> bool:
    return all(
        _holds(found[name], value) if _is_config(value) else found.get(name) == value
        for name, value in wanted.items()
        if name not in NOT_COMPARED
    )


def _with_older_names(fields: Fields) -> Fields:
    """A config that transformers 5 wrote, or that has no base, gets its renamed settings under both names."""
    fields = {name: _with_older_names(value) if _is_config(value) else value for name, value in fields.items()}
    rope, family = fields.get("rope_parameters") or {}, fields.get("model_type", "")
    for layers, name in THETA_NAMES.get(family, {"full_attention": "rope_theta"}).items():
        scaling = dict(rope.get(layers) or rope)
        if "rope_theta" in scaling:
            fields[name] = scaling.pop("rope_theta")
            if share := scaling.pop("partial_rotary_factor", None):
                fields["rotary_pct" if family == "gpt_neox" else "partial_rotary_factor"] = share
            if scaling != {"rope_type": "default"} and layers != "sliding_attention":
                fields["rope_scaling"] = scaling
    if fields.get("scale_decoder_outputs") is False:  # T5 used to have one setting for both
        fields["tie_word_embeddings"] = False
    return fields


def _with_dtype(fields: Fields, dtype: str | None, *, is_part: bool = False) -> Fields:
    names = [name for name in ("dtype", "torch_dtype") if name in fields] or ([] if is_part else ["dtype"])
    parts = {
        name: _with_dtype(part, dtype, is_part=True)
        for name, part in fields.items()
        if name.endswith("_config") and isinstance(part, dict)
    }
    return fields | parts | dict.fromkeys(names, dtype)
