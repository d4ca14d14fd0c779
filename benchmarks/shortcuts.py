"""What each shortcut that reaches into a model or replaces one of torch's functions earns, on a CPU.

python benchmarks/shortcuts.py

Steps with and without a shortcut take turns in one process. The rows are random tokens.
"""

import random
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from classify import MODEL as ENCODER
from harness import options, spread

import rawloop as rl
from rawloop.text import hidden_states, label_logits, output_head, pack_labelled, use_row_attention


def compare(name, step, without, rounds):
    """`without` gives a context in which `step` runs without the shortcut. The first round is not counted."""
    ratios = []
    for _ in range(rounds + 1):
        seconds = []
        for context in (nullcontext, without):
            with context():
                start = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - start)
        ratios.append(seconds[1] / seconds[0])
    print(f"| {name} | {spread(ratios[1:])} |", flush=True)


def lomo_step():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32).train()
    use_row_attention(model)
    head, optimizer, tokens = output_head(model), rl.Lomo(model.parameters(), 1e-4), torch.randint(49_000, (1, 256))
    batch = rl.pack({"input_ids": tokens, "labels": tokens}, [0])

    def step():
        with rl.skip_weight_gradients(model):
            loss = -rl.token_logprobs(hidden_states(model, batch), head, batch.targets).mean()
            rl.lomo_backward(loss, optimizer, max_norm=1.0)

    return step


def classifier_step(shortest, longest, count):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER).train()
    use_row_attention(model)
    optimizer, draw = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), random.Random(0)
    rows = [draw.choices(range(5, 250_000), k=draw.randint(shortest, longest)) for _ in range(count)]

    def step():
        batch = pack_labelled({"input_ids": rows, "labels": [[0]] * count}, range(count))
        F.cross_entropy(label_logits(model, batch), batch.targets).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def main():
    args = options(__doc__, rounds=5)
    rl.ddp_setup()
    torch.set_num_threads(args.threads)
    print("| Shortcut | Speed with it over speed without |\n|---|---|")
    without = partial(patch, "rawloop.skip_weight_gradients", nullcontext)
    compare("`skip_weight_gradients`, in a clipped LOMO step", lomo_step(), without, args.rounds)
    without = partial(patch, "rawloop.text.forward._gradient_by_rows", nullcontext)
    compare("A classifier's sparse embedding gradient", classifier_step(4, 40, 32), without, args.rounds)
    without = partial(patch, "rawloop.attention.is_quicker", lambda *_: False)
    compare("16-bit dropout in attention, on rows of 128 tokens", classifier_step(128, 128, 8), without, args.rounds)


if __name__ == "__main__":
    main()
