"""Speed and memory of causal_lm beside TRL: SmolLM2-135M in fp32, on the first 32 self-instruct tasks.

python benchmarks/causal_lm.py seed_tasks.jsonl
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, read_jsonl, run_peer, run_recipe
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"


def first_tasks(path):
    return [
        {
            "prompt": f"{task['instruction']}\n{task['instances'][0]['input']}\n",
            "completion": task["instances"][0]["output"],
        }
        for task in read_jsonl(path)[:32]
    ]


def lengths_of(rows, tokenizer):
    return [min(sum(len(tokenizer(text)["input_ids"]) for text in row.values()) + 1, 512) for row in rows]


def main():
    args = options(__doc__, "tasks", epochs=1)
    rows = first_tasks(args.tasks)
    lengths = lengths_of(rows, AutoTokenizer.from_pretrained(MODEL))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = {"model_name_or_path": MODEL, "data_path": folder / "rows.jsonl", "max_length": 512}
        peer = partial(run_peer, "trl_sft", folder, MODEL, threads=args.threads)
        contenders = {
            "rawloop, batch 8": partial(
                run_recipe, "causal_lm.py", folder, flags, lengths, 8, 4 * args.epochs, args.threads
            ),
            "TRL SFTTrainer, batch 8": partial(peer, "padded", args.epochs),
            "TRL with packing, batch 2": partial(peer, "packed", args.epochs),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
