"""LoRA beside TRL with PEFT: SmolLM2-135M in fp32, rank 16 on every linear layer, on 32 self-instruct tasks.

python benchmarks/lora.py seed_tasks.jsonl
python benchmarks/lora.py seed_tasks.jsonl --part memory [--mixed_precision bf16]    # QLoRA beside LoRA on SmolLM2-360M
"""

import tempfile
from functools import partial
from pathlib import Path

from causal_lm import MODEL, first_tasks
from harness import compare, options, recipe_command, run_peer, run_process, run_recipe, spread, write_jsonl
from transformers import AutoTokenizer


def megabytes(files):
    return sum(path.stat().st_size for path in files) / 1e6


def speed(args, folder, flags, rows):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lengths = [min(sum(len(tokenizer(text)["input_ids"]) for text in row.values()) + 1, 512) for row in rows]
    peer = partial(run_peer, "trl_sft", folder, MODEL, threads=args.threads)
    contenders = {
        "rawloop, batch 8": partial(run_recipe, "causal_lm.py", folder, flags, lengths, 8, 4, args.threads),
        "TRL, padded batch 8": partial(peer, "padded", 1, True),
        "TRL, packed batch 2": partial(peer, "packed", 1, True),
        "TRL, 8 batches of 1": partial(peer, "single", 1, True),
    }
    compare(contenders, args.rounds)
    run = folder / "saved"
    run_process(recipe_command("causal_lm.py", folder, flags | {"max_steps": 1, "output_dir": run}))
    parts = ("model/*.safetensors", "checkpoint-1/*", "checkpoint-1/adapter_model.safetensors")
    print("MB of the model, a checkpoint and its adapter:", *(f"{megabytes(run.glob(part)):.1f}" for part in parts))


def memory(args, folder, flags):
    flags |= {"model_name_or_path": "HuggingFaceTB/SmolLM2-360M", "max_steps": 2, "gradient_checkpointing": True}
    flags |= {"merge_adapter": False, "per_device_train_batch_size": 2}
    print("| Method | Peak GB | Of that, not mapped from a file |\n|---|---|---|")
    for name, changes in {"LoRA": {}, "QLoRA": {"load_in_4bit": True}}.items():
        changes |= {"mixed_precision": args.mixed_precision}
        runs = [flags | changes | {"output_dir": folder / f"{name}-{number}"} for number in range(args.rounds)]
        usages = [run_process(recipe_command("causal_lm.py", folder, run), threads=args.threads) for run in runs]
        peak, private = (spread([usage[key] for usage in usages]) for key in ("peak_gb", "private_gb"))
        print(f"| {name} | {peak} | {private} |", flush=True)


def main():
    args = options(__doc__, "tasks", part="speed", mixed_precision="no")
    rows = first_tasks(args.tasks)
    with tempfile.TemporaryDirectory() as name:
        data = write_jsonl(Path(name, "rows.jsonl"), rows)
        flags = {"model_name_or_path": MODEL, "data_path": data, "max_length": 512, "lora_r": 16}
        speed(args, Path(name), flags, rows) if args.part == "speed" else memory(args, Path(name), flags)


if __name__ == "__main__":
    main()
