"""Write a tokenizer or a processor as its base's own files, with only what the run changed.

transformers 5 saves one in a form that older readers refuse, and without the vocabulary files that converters need.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from rawloop.checkpoint.config_file import ROUNDS, Fields, quietly, read_json, write_json
from rawloop.errors import say

CONFIG, PIPELINE = "tokenizer_config.json", "tokenizer.json"
ROLES, ADDED = "special_tokens_map.json", "added_tokens.json"
PROCESSOR, OLD_TEMPLATE = "processor_config.json", "chat_template.json"
PROCESSOR_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
# How it was loaded, what its last call left behind, and the added tokens, which are compared by themselves.
NOT_COMPARED = ("is_local", "local_files_only", "truncation", "padding", "added_tokens", "added_tokens_decoder")


def text_part(tokenizer: Any) -> Any:
    return tokenizer.tokenizer if isinstance(tokenizer, transformers.ProcessorMixin) else tokenizer


def write_tokenizer(tokenizer: Any, folder: Path, base: Path | None) -> None:
    """Write it into `folder`, beside the model's config. `base` is the folder that it was loaded from, if any."""
    if base:
        before = set(folder.rglob("*"))
        with suppress(Exception), quietly():  # a class of the user's own, for one, cannot be read back
            if _write_from_base(tokenizer, folder, base):
                return
        for path in sorted(set(folder.rglob("*")) - before, reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()
        say(f"warning: the files in {base} no longer give this run's tokenizer, so the export's are written anew.")
    tokenizer.save_pretrained(folder)
    if (folder / CONFIG).exists():
        _update(folder / CONFIG, _under_older_names(read_json(folder / CONFIG), tokenizer))


def _write_from_base(tokenizer: Any, folder: Path, base: Path) -> bool:
    """Copy the base's files, and amend them until they load as `tokenizer`. Return whether they do."""
    is_processor = text_part(tokenizer) is not tokenizer
    auto: Any = transformers.AutoProcessor if is_processor else transformers.AutoTokenizer
    names = [CONFIG, PIPELINE, ROLES, ADDED, *TEMPLATES, OLD_TEMPLATE, *VOCABULARIES]
    names += text_part(tokenizer).vocab_files_names.values()
    names += [PROCESSOR, *PROCESSOR_PARTS.values()] if is_processor else []
    for file in {file for name in names for file in base.glob(name)}:
        (folder / file.relative_to(base)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(base))
    wanted, config = _describe(tokenizer), read_json(folder / CONFIG)
    if not (folder / "config.json").exists():  # as beside an adapter, where nothing else tells the class
        config.setdefault("tokenizer_class", wanted[CONFIG]["tokenizer_class"])
    _update(folder / CONFIG, _under_older_names(config, tokenizer))
    for _ in range(ROUNDS):
        found = _describe(auto.from_pretrained(folder, trust_remote_code=False))
        changes = {part: _changed(found[part], wanted[part]) for part in wanted}
        if not any(changes.values()):
            return True
        _amend_tokens(folder, changes, tokenizer)
        _amend_processor(folder, changes[PROCESSOR], found[PROCESSOR])
        if changes["templates"]:
            _replace_templates(folder, wanted["templates"]["by file"])
    return False


def _describe(tokenizer: Any) -> dict[str, Fields]:
    """Return all that the installed transformers would save of it."""
    with TemporaryDirectory() as name:
        tokenizer.save_pretrained(folder := Path(name))
        described = {file: read_json(folder / file) for file in (CONFIG, PIPELINE, PROCESSOR)}
        files = (file for pattern in TEMPLATES for file in folder.glob(pattern))
        templates = {str(file.relative_to(folder)): file.read_bytes() for file in files}
    added = {str(number): token.__getstate__() for number, token in text_part(tokenizer).added_tokens_decoder.items()}
    vocabulary = {"tokens": text_part(tokenizer).get_vocab(), "model": described[PIPELINE].pop("model", None)}
    return described | {ADDED: added, "templates": {"by file": templates}, "vocabulary": vocabulary}


def _changed(found: Fields, wanted: Fields) -> Fields:
    return {name: value for name, value in wanted.items() if found.get(name) != value and name not in NOT_COMPARED}


def _update(path: Path, changes: Fields) -> None:
    """A file that says all this already keeps its bytes."""
    if (fields := read_json(path)) | changes != fields:
        write_json(path, fields | changes)


def _under_older_names(settings: Fields, tokenizer: Any) -> Fields:
    """Return settings of tokenizer_config.json as both transformers 4 and 5 read them."""
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        settings = settings | {"additional_special_tokens": extra, "extra_special_tokens": {}}
    if settings.get("tokenizer_class") == "TokenizersBackend":  # whose inputs are not that older class's by default
        inputs = text_part(tokenizer).model_input_names
        settings = settings | {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    return settings


def _amend_tokens(folder: Path, changes: dict[str, Fields], tokenizer: Any) -> None:
    """Each reader looks for a token in another file, so all that list tokens must agree."""
    settings, added = _under_older_names(changes[CONFIG], tokenizer), changes[ADDED]
    if (listed := read_json(folder / CONFIG).get("added_tokens_decoder")) is not None:
        settings = settings | {"added_tokens_decoder": listed | added}
    _update(folder / CONFIG, settings)
    if (folder / ROLES).exists():
        roles = (*text_part(tokenizer).SPECIAL_TOKENS_ATTRIBUTES, "additional_special_tokens")
        _update(folder / ROLES, {name: value for name, value in settings.items() if name in roles})
    _update(folder / ADDED, {token["content"]: int(number) for number, token in added.items()})
    if (folder / PIPELINE).exists() and (added or changes[PIPELINE]):
        tokens = {token["id"]: token for token in read_json(folder / PIPELINE)["added_tokens"]}
        tokens |= {int(number): {"id": int(number), **token} for number, token in added.items()}
        _update(folder / PIPELINE, changes[PIPELINE] | {"added_tokens": [tokens[at] for at in sorted(tokens)]})


def _amend_processor(folder: Path, changes: Fields, found: Fields) -> None:
    stored = read_json(folder / PROCESSOR)
    for name, value in changes.items():
        if name in PROCESSOR_PARTS and name not in stored:  # each part used to have a file of its own
            _update(folder / PROCESSOR_PARTS[name], _changed(found[name], value))
        else:
            _update(folder / PROCESSOR, {name: value})


def _replace_templates(folder: Path, templates: dict[str, bytes]) -> None:
    for file in [file for pattern in (*TEMPLATES, OLD_TEMPLATE) for file in folder.glob(pattern)]:
        file.unlink()
    for path in (folder / CONFIG, folder / PROCESSOR):
        if (fields := read_json(path)).pop("chat_template", None):
            write_json(path, fields)
    for name, content in templates.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
