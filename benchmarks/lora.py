"""LoRA beside TRL with PEFT: SmolLM2-135M in fp32, rank 16 on every linear layer, on 32 self-instruct tasks.

python benchmarks/lora.py seed_tasks.jsonl
python benchmarks/lora.py seed_tasks.jsonl --part memory    # QLoRA beside LoRA on SmolLM2-360M
"""

import tempfile
from functools import partial
from pathlib import Path

from causal_lm import MODEL, first_tasks
from harness import compare, options, recipe_command, run_peer, run_process, run_recipe, write_jsonl
from transformers import AutoTokenizer


def megabytes(files):
    return sum(path.stat().st_size for path in files) / 1e6


def speed(args, folder, flags, rows):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lengths = [min(sum(len(tokenizer(text)["input_ids"]) for text in row.values()) + 1, 512) for row in rows]
    peer = partial(run_peer, "causal_lm_trl.py", folder, MODEL, threads=args.threads)
    contenders = {
        "rawloop, batch 8": partial(run_recipe, "causal_lm.py", folder, flags, lengths, 8, 4, args.threads),
        "TRL, padded batch 8": partial(peer, "padded", 1, "lora"),
        "TRL, packed batch 2": partial(peer, "packed", 1, "lora"),
        "TRL, 8 batches of 1": partial(peer, "single", 1, "lora"),
    }
    compare(contenders, args.rounds)
    run = folder / "saved"
    run_process(recipe_command("causal_lm.py", folder, flags | {"max_steps": 1, "output_dir": run}))
    parts = ("model/*.safetensors", "checkpoint-1/*", "checkpoint-1/adapter_model.safetensors")
    print("MB of the model, a checkpoint and its adapter:", *(f"{megabytes(run.glob(part)):.1f}" for part in parts))


def memory(args, folder, flags):
    flags |= {"model_name_or_path": "HuggingFaceTB/SmolLM2-360M", "max_steps": 2, "gradient_checkpointing": True}
    flags |= {"merge_adapter": False, "per_device_train_batch_size": 2}
    print("| Base | Peak GB | Of that, not mapped from a file |\n|---|---|---|")
    for name, changes in {"fp32": {}, "4 bits": {"load_in_4bit": True}}.items():
        command = recipe_command("causal_lm.py", folder, flags | changes | {"output_dir": folder / name})
        usage = run_process(command, threads=args.threads)
        print(f"| {name} | {usage['peak_gb']:.2f} | {usage['private_gb']:.2f} |", flush=True)


def main():
    args = options(__doc__, "tasks", part="speed")
    rows = first_tasks(args.tasks)
    with tempfile.TemporaryDirectory() as name:
        data = write_jsonl(Path(name, "rows.jsonl"), rows)
        flags = {"model_name_or_path": MODEL, "data_path": data, "max_length": 512, "lora_r": 16}
        speed(args, Path(name), flags, rows) if args.part == "speed" else memory(args, Path(name), flags)


if __name__ == "__main__":
    main()
