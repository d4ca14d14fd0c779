"""SmolLM2-135M on COPA for one epoch in fp32: zero-shot, LOMO, AdaLomo and AdamW, each at its default rate.

python benchmarks/copa.py train.jsonl val.jsonl
"""

import json
import tempfile
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_process

MODEL = "HuggingFaceTB/SmolLM2-135M"
args = options(__doc__, "train", "valid")


def run(recipe, folder, flags):
    usage = run_process(recipe_command(recipe, folder, {"logging_steps": 5} | flags), threads=args.threads)
    return usage | json.loads((folder / "run" / "results.json").read_text())


def choose(folder, **flags):
    shared = {"config": "copa", "model_name_or_path": MODEL, "data_path": args.train, "eval_data_path": args.valid}
    shared |= {"mixed_precision": None, "gradient_checkpointing": False, "num_train_epochs": 1, "save_strategy": "no"}
    return run("lomo_finetune.py", folder, shared | flags)


def adamw(folder):
    """causal_lm.py trains on the very text that the preset makes; lomo_finetune.py then scores its export."""
    joint = {"cause": " because", "effect": " so"}
    rows = [
        {
            "prompt": row["premise"].removesuffix(".") + joint[row["question"]],
            "completion": " " + row[f"choice{row['label'] + 1}"],
        }
        for row in read_jsonl(args.train)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"model_name_or_path": MODEL, "data_path": folder / "rows.jsonl", "per_device_train_batch_size": 16}
    training = run("causal_lm.py", folder, flags | {"num_train_epochs": 1, "warmup_ratio": 0.1, "save_strategy": "no"})
    scoring = choose(folder / "scoring", model_name_or_path=folder / "run" / "model", do_train=False)
    return scoring | {
        "wall_seconds": training["wall_seconds"] + scoring["wall_seconds"],
        "private_gb": training["private_gb"],
    }


CONTENDERS = {
    "zero-shot": lambda folder: choose(folder, do_train=False),
    "LOMO": lambda folder: choose(folder, optim="lomo"),
    "AdaLomo": lambda folder: choose(folder, optim="adalomo"),
    "AdamW": adamw,
}
print("| Optimizer | Validation loss | Accuracy | Seconds in all | Peak private GB |\n|---|---|---|---|---|")
for name, contender in CONTENDERS.items():
    with tempfile.TemporaryDirectory() as folder:
        result = contender(Path(folder))
    cells = f"{result['eval_loss']:.3f} | {result['eval_accuracy']:.2f} | {result['wall_seconds']:.0f}"
    print(f"| {name} | {cells} | {result['private_gb']:.1f} |", flush=True)
