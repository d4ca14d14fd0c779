"""The small files of a base that its export needs as they are. Only files that a loader asks for are taken.

A base's folder may hold anything else, such as stale weights in other formats, a token or someone's data.
"""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from rawloop.checkpoint.config_file import read_json
from rawloop.checkpoint.weights import WEIGHTS
from rawloop.errors import say
from rawloop.export.tokenizer_files import CONFIG, OLD_TEMPLATE, PROCESSOR, PROCESSOR_PARTS

PROCESSORS = (PROCESSOR, *PROCESSOR_PARTS.values(), "audio_tokenizer_config.json")
MODULES = "modules.json"  # sentence-transformers' list of what follows the model, such as pooling


def download_files(name: str, commit: str, base: Path) -> None:
    """Bring them into the hub's cache at `base`. Loading the model fetched only what its own class reads."""
    try:
        for _ in range(2):  # the first round brings the list of modules
            patterns = ["config.json", "*.py", OLD_TEMPLATE, *PROCESSORS, *_sentence_files(base)]
            snapshot_download(name, revision=commit, allow_patterns=patterns)
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        say(f"warning: {name} is out of reach ({type(error).__name__}), so the export has only its cached files.")


def wanted_files(base: Path, *, embeds: bool) -> list[Path]:
    """Return the processor's files, the model's code and, for a model that `embeds`, sentence-transformers' files."""
    patterns = [*PROCESSORS, *(_sentence_files(base) if embeds else ())]
    files = [file for pattern in patterns for file in base.glob(pattern)]
    named = [read_json(base / name).get("auto_map") for name in ("config.json", CONFIG, *PROCESSORS)]
    modules = re.findall(r"'(\w+)\.\w+'", repr([named, read_json(base / MODULES)]))  # each names `module.Class`
    for module in modules:  # the list grows by what each imports from beside it
        if (file := base / f"{module}.py").is_file() and file not in files:
            files.append(file)
            modules += re.findall(r"^\s*from\s+\.(?:\s*import\s+)?(\w+)", file.read_text("utf-8", "replace"), re.M)
    return files


def _sentence_files(base: Path) -> list[str]:
    names = [MODULES, "sentence_*_config.json", "config_sentence_transformers.json"]
    for module in read_json(base / MODULES):
        # A folder with the transformer itself would hold the weights from before training.
        if re.fullmatch(r"\w[\w-]*", path := module["path"]) and not module["type"].endswith("Transformer"):
            names += [f"{path}/config.json", f"{path}/{WEIGHTS}"]
            names += [] if (base / path / WEIGHTS).exists() else [f"{path}/pytorch_model.bin"]
    return names
