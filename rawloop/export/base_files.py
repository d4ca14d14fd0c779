"""The small files of a base that its export needs as they are. Only files that a loader asks for are taken.

A base's folder may hold anything else, such as stale weights in other formats, a token or someone's data.
"""

import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from rawloop.checkpoint.config_file import read_json
from rawloop.errors import say
from rawloop.export.tokenizer_files import CONFIG, OLD_TEMPLATE, PROCESSOR, PROCESSOR_PARTS

PROCESSORS = (PROCESSOR, *PROCESSOR_PARTS.values(), "audio_tokenizer_config.json")
MODULES = "modules.json"  # sentence-transformers' list of what follows the model, such as pooling
SENTENCE_FILES = (MODULES, "sentence_*_config.json", "config_sentence_transformers.json")


def download_files(name: str, commit: str, base: Path) -> None:
    """Bring them into the hub's cache at `base`. Loading the model fetched only what its own class reads."""
    try:
        patterns = [*PROCESSORS, *SENTENCE_FILES, OLD_TEMPLATE, "[0-9]*/config.json", "*.py"]
        snapshot_download(name, revision=commit, allow_patterns=patterns)
        if weights := [f"{module}/*model.*" for module in _module_folders(base)]:
            snapshot_download(name, revision=commit, allow_patterns=weights)
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        say(f"warning: {name} is out of reach ({type(error).__name__}), so the export has only its cached files.")


def copy_files(base: Path, folder: Path, *, processor: bool, sentences: bool) -> None:
    """Copy the base's code, and if wanted its processor's files and those of sentence-transformers."""
    names = [*(PROCESSORS if processor else ()), *(SENTENCE_FILES if sentences else ())]
    for module in _module_folders(base) if sentences else ():
        (folder / module).mkdir(exist_ok=True)
        is_safe = (base / module / "model.safetensors").exists()
        names += [f"{module}/config.json", f"{module}/{'model.safetensors' if is_safe else 'pytorch_model.bin'}"]
    for file in {*(file for name in names for file in base.glob(name)), *_code(base)}:
        shutil.copyfile(file, folder / file.relative_to(base))


def _module_folders(base: Path) -> list[str]:
    """A folder with the transformer itself would hold the weights from before training."""
    paths = [module["path"] for module in read_json(base / MODULES) if not module["type"].endswith("Transformer")]
    return [path for path in paths if re.fullmatch(r"\w[\w-]*", path)]


def _code(base: Path) -> list[Path]:
    """Return the Python files that the configs name as `module.Class`, and those that they import from beside them."""
    named = [read_json(base / name).get("auto_map") for name in ("config.json", CONFIG, *PROCESSORS)]
    named += [module["type"] for module in read_json(base / MODULES)]
    modules, files = re.findall(r"'(\w+)\.\w+'", repr(named)), []
    for module in modules:  # the list grows as it is read
        if (file := base / f"{module}.py").is_file() and file not in files:
            files.append(file)
            modules += re.findall(r"^\s*from\s+\.(?:\s*import\s+)?(\w+)", file.read_text("utf-8", "replace"), re.M)
    return files
