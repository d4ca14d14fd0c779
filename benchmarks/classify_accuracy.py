"""Accuracy of classify beside transformers.Trainer: a multilingual MiniLM, one epoch, batch 32, rate 1e-4.

python benchmarks/classify_accuracy.py TRAIN VALID TEXT_COLUMN LABEL_COLUMN
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from classify import MODEL, write_rows
from harness import RECIPES, options, run_peer, run_process

from rawloop.precision import has_bf16

args = options(__doc__, "train", "valid", "text_column", "label_column", seed=42)
bf16 = has_bf16(torch.device("cpu"))
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for split in ("train", "valid"):
        write_rows(getattr(args, split), folder / f"{split}.jsonl", args.text_column, args.label_column)
    shared = {"num_train_epochs": 1, "learning_rate": 1e-4, "warmup_steps": 30, "seed": args.seed, "bf16": bf16}
    flags = shared | {"model_name_or_path": MODEL, "per_device_train_batch_size": 32, "max_length": 128}
    flags |= {
        "data_path": args.train,
        "eval_data_path": args.valid,
        "output_dir": folder / "run",
        "save_strategy": "no",
    }
    flags |= {"text_column": args.text_column, "label_column": args.label_column}
    command = [sys.executable, RECIPES / "classify.py", *(f"--{name}={value}" for name, value in flags.items())]
    usage = run_process(command, threads=args.threads)
    print(
        f"rawloop: {(folder / 'run' / 'results.json').read_text().strip()}, {usage['wall_seconds']:.0f} s", flush=True
    )
    usage = run_peer("classify_trainer.py", folder, MODEL, json.dumps(shared | {"use_cpu": True}), threads=args.threads)
    print(f"Trainer: accuracy {(folder / 'accuracy.json').read_text()}, {usage['wall_seconds']:.0f} s (bf16: {bf16})")
