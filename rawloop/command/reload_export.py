"""Load an export as someone without rawloop would, and print its largest difference from a checkpoint.

Run as a script, in a process of its own: python reload_export.py EXPORT CHECKPOINT
"""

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


if __name__ == "__main__":
    sys.modules["rawloop"] = None  # type: ignore[assignment]
    main = next(path for name in MAIN_WEIGHTS if (path := Path(sys.argv[2]) / name).exists())
    loaded, saved = load_weights(Path(sys.argv[1])), load_file(main)
    if absent := sorted(saved.keys() - loaded.keys()):
        sys.exit(f"the export lacks {absent[:5]}")
    for path in Path(sys.argv[2]).glob("*.safetensors"):  # modules saved beside the model
        if path != main and path.stem != "state":
            if not (Path(sys.argv[1]) / path.name).exists():
                sys.exit(f"the export lacks {path.name}")
            for tensors, file in ((loaded, Path(sys.argv[1]) / path.name), (saved, path)):
                tensors.update({f"{path.name}:{name}": tensor for name, tensor in load_file(file).items()})
    differences = (loaded[name].float() - tensor.float() for name, tensor in saved.items() if tensor.numel())
    print(max(float(difference.nan_to_num().abs().max()) for difference in differences))
