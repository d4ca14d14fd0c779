"""How evenly a step of 64 rows is cut for 8 ranks, counted in tokens, and how long the cut of 4,096 rows takes.

python benchmarks/cutting.py gsm8k/train.jsonl seed_tasks.jsonl
"""

import sys
import timeit
from functools import partial

import numpy as np
import torch
from harness import options, read_jsonl, spread
from transformers import AutoTokenizer

from rawloop import cut_step, step_rows
from rawloop.data.cache import Ragged
from rawloop.trees import common_starts

CEILINGS = {
    "8 rows": {"max_rows": 8},
    "2 rows": {"max_rows": 2},
    "4,096 tokens": {"max_rows": sys.maxsize, "max_tokens": 4096},
}


def computed(rows):
    return sum(map(len, rows)) - common_starts(rows)[1].sum()


def main():
    args = options(__doc__, "gsm8k", "tasks", steps=100)
    texts = {
        "GSM8K": [f"{row['question']}\n{row['answer']}" for row in read_jsonl(args.gsm8k)],
        "Self-instruct": [
            f"{row['instruction']}\n{row['instances'][0]['input']}\n{row['instances'][0]['output']}"
            for row in read_jsonl(args.tasks)
        ],
    }
    texts["GSM8K after one of four long prompts"] = [
        texts["Self-instruct"][at % 4] * 4 + text for at, text in enumerate(texts["GSM8K"])
    ]
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    print("| Data | Ceiling | Busiest rank over the mean | The least possible | ms to cut 4,096 rows |")
    print("|---|---|---|---|---|")
    for name, rows in texts.items():
        ids = tokenizer(rows)["input_ids"]
        tokens = Ragged(np.concatenate(ids).astype(np.int32), np.cumsum([0, *map(len, ids)]))
        lengths = tokens.lengths()
        for label, ceiling in CEILINGS.items():
            cut = partial(cut_step, world=8, packed=True, device=torch.device("cuda"), tokens=tokens, **ceiling)
            ratios, bounds = [], []
            for step in range(args.steps):
                chosen = step_rows(step, size=len(rows), batch_size=64, seed=42)
                shares = [cut(chosen, lengths, rank=rank) for rank in range(8)]
                loads = [sum(computed([ids[row] for row in piece]) for piece in share) for share in shares]
                ratios.append(max(loads) / np.mean(loads))
                # The longest row's rank takes seven more if all ranks have eight.
                least = lengths[chosen].max() + (0 if "max_tokens" in ceiling else np.sort(lengths[chosen])[:7].sum())
                bounds.append(max(1, least / lengths[chosen].sum() * 8))
            large = partial(cut, step_rows(0, size=len(rows), batch_size=4096, seed=42), lengths, rank=0)
            times = [1000 * seconds for seconds in timeit.repeat(large, number=1, repeat=args.rounds)]
            print(f"| {name} | {label} | {np.mean(ratios):.2f} | {np.mean(bounds):.2f} | {spread(times, 0)} |")


if __name__ == "__main__":
    main()
