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

MAIN_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def load_weights(export: Path) -> dict[str, Tensor]:
    if not (export / "config.json").exists():
        files = [*export.glob("model-*-of-*.safetensors")] or [export / "model.safetensors"]
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    return load_model(export).state_dict()


def load_model(export: Path) -> Any:
    config = json.loads((export / "config.json").read_text(encoding="utf-8"))
    library = importlib.import_module("diffusers" if "_class_name" in config else "transformers")
    library.utils.logging.disable_progress_bar()
    name = config.get("_class_name") or config["architectures"][0]
    if not hasattr(library, name):
        sys.exit(f"config.json names the class {name}, which {library.__name__} does not have")
    model, report = getattr(library, name).from_pretrained(export, output_loading_info=True)
    if faults := {kind: sorted(names)[:5] for kind, names in report.items() if names}:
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

    adapter = json.loads((checkpoint / "adapter_config.json").read_text(encoding="utf-8"))
    model, base = load_model(export), adapter["base_model_name_or_path"]
    exported = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    part = (
        {"subfolder": "transformer"}
        if hasattr(model, "register_to_config") and not Path(base, "config.json").exists()
        else {}
    )
    original = type(model).from_pretrained(base, revision=adapter["revision"], **part).state_dict()
    # The export gives the shapes, and the base the values. What the base lacks must come from the adapter.
    for name, tensor in model.state_dict().items():
        if name in original and original[name].shape[1:] == tensor.shape[1:] and tensor.ndim:
            tensor[: len(original[name])] = original[name][: len(tensor)]
    wrapped = PeftModel.from_pretrained(model, checkpoint)
    if (trained := checkpoint / "beyond_adapter.safetensors").exists():
        model.load_state_dict(load_file(trained), strict=False)
    merged = wrapped.merge_and_unload().state_dict()
    largest = max(
        float((merged[name].float() - tensor.float()).nan_to_num().abs().max()) for name, tensor in exported.items()
    )
    return largest * (largest > 1e-6)


def compare(export: Path, checkpoint: Path) -> tuple[int, float]:
    """Return how many weights came from elsewhere in the checkpoint, and the largest difference among the others."""
    if (checkpoint / "adapter_config.json").exists():
        return 0, compare_with_adapter(export, checkpoint)
    main = [path for name in MAIN_WEIGHTS for path in checkpoint.glob(name.replace(".", "*."))]
    loaded, saved = load_weights(export), {name: value for path in main for name, value in load_file(path).items()}
    if absent := sorted(saved.keys() - loaded.keys()):
        sys.exit(f"model/ lacks {absent[:5]}")
    # A loop may export other weights on purpose, such as their moving average, if its checkpoints hold those too.
    exported, elsewhere = {content(tensor) for tensor in loaded.values()}, set()
    for path in sorted(set(checkpoint.glob("*.safetensors")) - set(main)):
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
