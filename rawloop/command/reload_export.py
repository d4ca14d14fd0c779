"""Load an export as someone without rawloop would, and print how it compares with a checkpoint.

Run as a script, in a process of its own: python reload_export.py EXPORT CHECKPOINT
"""

import hashlib
import importlib
import json
import sys
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

MAIN_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def load_weights(export: Path) -> dict[str, Tensor]:
    if not (export / "config.json").exists():
        return load_file(export / "model.safetensors")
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
    return model.state_dict()


def content(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.float().contiguous().numpy().tobytes()).digest()


def compare(export: Path, checkpoint: Path) -> tuple[int, float]:
    """Return how many weights came from elsewhere in the checkpoint, and the largest difference among the others."""
    main = next(path for name in MAIN_WEIGHTS if (path := checkpoint / name).exists())
    loaded, saved = load_weights(export), load_file(main)
    if absent := sorted(saved.keys() - loaded.keys()):
        sys.exit(f"the export lacks {absent[:5]}")
    # A loop may export other weights on purpose, such as their moving average, if its checkpoints hold those too.
    exported, elsewhere = {content(tensor) for tensor in loaded.values()}, set()
    for path in sorted(set(checkpoint.glob("*.safetensors")) - {main}):
        tensors = load_file(path)
        contents = {content(tensor) for tensor in tensors.values()}
        if (export / path.name).exists():  # a module saved beside the model
            saved |= {f"{path.name}:{name}": tensor for name, tensor in tensors.items()}
            loaded |= {f"{path.name}:{name}": tensor for name, tensor in load_file(export / path.name).items()}
        elif path.stem != "state" and not exported <= contents:
            sys.exit(f"the export lacks {path.name}")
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
