"""Load an export as someone without rawloop would, and print how it compares with a checkpoint.

Run as a script, in a process of its own: python reload_export.py EXPORT CHECKPOINT
"""

import hashlib
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

MAIN_WEIGHTS = ("model.safetensors", "model-*.safetensors", "diffusion_pytorch_model*.safetensors")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def load_files(folder: Path, *patterns: str) -> dict[str, Tensor]:
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def load_model(export: Path, config: Any) -> Any:
    """Load it as the class that `config` names. It may hold more than that reads, as its base did."""
    library = importlib.import_module("diffusers" if "_class_name" in config else "transformers")
    library.utils.logging.disable_progress_bar()
    name = config.get("_class_name") or config["architectures"][0]
    if not hasattr(library, name):
        sys.exit(f"config.json names the class {name}, which {library.__name__} does not have")
    model, report = getattr(library, name).from_pretrained(export, output_loading_info=True)
    if faults := {kind: sorted(names)[:5] for kind, names in report.items() if names and kind != "unexpected_keys"}:
        sys.exit(f"from_pretrained reports {faults}")
    if library.__name__ == "transformers":
        if not any(export.glob("*token*")):
            sys.exit("the export has no tokenizer")
        sees_images = hasattr(model.config, "vision_config")
        (library.AutoProcessor if sees_images else library.AutoTokenizer).from_pretrained(export)
    return model


def content(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.float().contiguous().numpy().tobytes()).digest()


def compare_with_adapter(export: Path, checkpoint: Path) -> float:
    """Return how far the export is from what PEFT makes of the checkpoint's adapter and its base, beyond rounding."""
    from peft import PeftModel

    adapter = read_json(checkpoint / "adapter_config.json")
    model, base = load_model(export, read_json(checkpoint / "model_config.json")), adapter["base_model_name_or_path"]
    exported = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    is_in_pipeline = hasattr(model, "register_to_config") and not Path(base, "config.json").exists()
    part = {"subfolder": "transformer"} if is_in_pipeline else {}
    original = type(model).from_pretrained(base, revision=adapter["revision"], **part).state_dict()
    # The export gives the shapes, and the base the values. What the base lacks must come from the adapter.
    for name, tensor in model.state_dict().items():
        if name in original and original[name].shape[1:] == tensor.shape[1:] and tensor.ndim:
            tensor[: len(original[name])] = original[name][: len(tensor)]
    wrapped = PeftModel.from_pretrained(model, checkpoint)
    if absent := model.load_state_dict(load_files(checkpoint, "beyond_adapter.*"), strict=False).unexpected_keys:
        sys.exit(f"model/ lacks {absent[:5]}")
    merged = wrapped.merge_and_unload().state_dict()
    largest = max(
        float((merged[name].float() - tensor.float()).nan_to_num().abs().max()) for name, tensor in exported.items()
    )
    return largest * (largest > 1e-6)


def compare(export: Path, checkpoint: Path) -> tuple[int, float]:
    """Return how many weights came from elsewhere in the checkpoint, and the largest difference among the others."""
    if (checkpoint / "adapter_config.json").exists():
        return 0, compare_with_adapter(export, checkpoint)
    config, saved = read_json(checkpoint / "config.json"), load_files(checkpoint, *MAIN_WEIGHTS)
    has_class = config and (export / "config.json").exists()
    loaded = load_model(export, config).state_dict() if has_class else load_files(export, *MAIN_WEIGHTS)
    if absent := sorted(saved.keys() - loaded.keys()):
        sys.exit(f"model/ lacks {absent[:5]}")
    # A loop may export other weights on purpose, such as their moving average, if its checkpoints hold those too.
    exported, elsewhere = {content(tensor) for tensor in loaded.values()}, set()
    for path in sorted(path for path in checkpoint.glob("*.safetensors") if not any(map(path.match, MAIN_WEIGHTS))):
        tensors = load_file(path)
        contents = {content(tensor) for tensor in tensors.values()}
        if (export / path.name).exists():  # a module saved beside the model
            saved |= {f"{path.name}:{name}": tensor for name, tensor in tensors.items()}
            loaded |= {f"{path.name}:{name}": tensor for name, tensor in load_file(export / path.name).items()}
        elif not path.stem.startswith("state") and not exported <= contents:
            sys.exit(f"model/ lacks {path.name}")
        else:
            elsewhere |= contents
    differences = {
        name: float((loaded[name].float() - tensor.float()).nan_to_num().abs().max())
        for name, tensor in saved.items()
        if tensor.numel()
    }
    swapped = {name for name, size in differences.items() if size and content(loaded[name]) in elsewhere}
    return len(swapped), max((size for name, size in differences.items() if name not in swapped), default=0.0)


if __name__ == "__main__":
    sys.modules["rawloop"] = None  # type: ignore[assignment]
    print(*compare(Path(sys.argv[1]), Path(sys.argv[2])))
