"""GRPO teaches SmolLM2-135M-Instruct to give the sum of two numbers below 20 within eight tokens."""

import tempfile
from itertools import product
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_process, write_jsonl
from post_training import MODEL

args = options(__doc__, steps=25)
rows = [
    {"prompt": [{"role": "user", "content": f"What is {one} + {other}?"}], "answer": one + other}
    for one, other in product(range(20), repeat=2)
]
with tempfile.TemporaryDirectory() as name:
    flags = {"model_name_or_path": MODEL, "data_path": write_jsonl(Path(name, "sums.jsonl"), rows), "lora_r": 16}
    flags |= {"eval_fraction": 0.15, "eval_on_start": True, "max_new_tokens": 8, "global_batch_size": 4}
    flags |= {"learning_rate": 2e-4, "max_steps": args.steps}
    run_process(recipe_command("grpo.py", Path(name), flags), threads=args.threads)
    for line in read_jsonl(Path(name, "run", "metrics.jsonl")):
        if "eval_reward" in line:
            print(f"step {line['step']}: held-out reward {line['eval_reward']:.3f}")
