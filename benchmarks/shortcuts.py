"""What each shortcut that reaches into a model or replaces one of torch's functions earns, on a CPU.

python benchmarks/shortcuts.py

Steps with and without a shortcut take turns, in one process or, where memory is measured, each in its own.
The rows are random tokens.
"""

import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from causal_lm import MODEL
from harness import options, read_jsonl, recipe_command, run_process, spread, write_jsonl

import rawloop as rl
from rawloop.text import hidden_states, output_head, sample_groups, use_row_attention


def compare(name, step, without, rounds):
    """`without` gives a context in which `step` runs without the shortcut. The first round is not counted."""
    ratios = []
    for _ in range(rounds + 1):
        seconds = []
        for context in (nullcontext, without):
            with context():
                seconds.append(seconds_of(step))
        ratios.append(seconds[1] / seconds[0])
    print(f"| {name} | {spread(ratios[1:])} | |", flush=True)


def lomo_step():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    use_row_attention(model)
    head, optimizer, tokens = output_head(model), rl.Lomo(model.parameters(), 1e-4), torch.randint(49_000, (1, 256))
    batch = rl.pack({"input_ids": tokens, "labels": tokens}, [0])

    def step():
        with rl.skip_weight_gradients(model):
            loss = -rl.token_logprobs(hidden_states(model, batch), head, batch.targets).mean()
            rl.lomo_backward(loss, optimizer, max_norm=1.0)

    return step


def sampler(with_own_cache, prompts, length, new_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    if with_own_cache:
        use_row_attention(model)
    model.generation_config.eos_token_id = [-1]  # so that both ways draw equally many tokens
    starts = torch.randint(49_000, (prompts, length), generator=torch.Generator().manual_seed(0)).tolist()
    return partial(sample_groups, model, starts, [[n] for n in range(prompts)], count=8, max_new_tokens=new_tokens)


def seconds_of(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compare_sampling(name, sizes, args):
    """The other way is transformers' cache, which a model without row attention gets."""
    speed, memory = [], []
    with tempfile.NamedTemporaryFile("r") as seconds:
        for _ in range(args.rounds):
            results = []
            for with_own_cache in (True, False):
                code = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import shortcuts as s\n"
                code += f"open({seconds.name!r}, 'w').write(str(s.seconds_of(s.sampler({with_own_cache}, *{sizes}))))"
                peak = run_process([sys.executable, "-c", code], threads=args.threads)["private_gb"]
                results.append((float(Path(seconds.name).read_text()), peak))
            speed.append(results[1][0] / results[0][0])
            memory.append(results[0][1] / results[1][1])
    print(f"| {name} | {spread(speed)} | {spread(memory)} |", flush=True)


def compare_runs(name, recipe, flags, switch_off, args):
    """Run the recipe as it is, and after the code `switch_off`. Rows have 256 tokens. The first step is not timed."""
    speed, memory = [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = [{"input_ids": row} for row in torch.randint(100, 49_000, (24, 256)).tolist()]
        flags |= {"model_name_or_path": MODEL, "data_path": write_jsonl(folder / "rows.jsonl", rows)}
        for _ in range(args.rounds):
            results = []
            for code in ("", switch_off):
                shutil.rmtree(folder / "run", ignore_errors=True)
                python, *words = recipe_command(recipe, folder, flags | {"max_steps": 3, "save_strategy": "no"})
                start = f"{code}\nimport runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
                peak = run_process([python, "-c", start, *words], threads=args.threads)["private_gb"]
                steps = read_jsonl(folder / "run" / "metrics.jsonl")[1:]
                results.append((sum(line["seconds_per_step"] for line in steps), peak))
            speed.append(results[1][0] / results[0][0])
            memory.append(results[0][1] / results[1][1])
    print(f"| {name} | {spread(speed)} | {spread(memory)} |", flush=True)


def main():
    args = options(__doc__, rounds=3)
    rl.ddp_setup()
    torch.set_num_threads(args.threads)
    print("| Shortcut | Speed with it over speed without | Peak memory with it over that without |\n|---|---|---|")
    without = partial(patch, "rawloop.skip_weight_gradients", nullcontext)
    compare("`skip_weight_gradients`, in a clipped LOMO step", lomo_step(), without, args.rounds)
    # As in the middle of a step with grpo.py's default sizes.
    compare_sampling("The sampler's own cache, 64 replies", (8, 200, 24), args)
    without = partial(patch, "rawloop.text.replies.products_in_blocks", nullcontext)
    compare(
        "`products_in_blocks`, for 16 replies; it needs `--threads 2`", sampler(True, 2, 16, 24), without, args.rounds
    )
    switch_off = "import rawloop.models.lean_lora as lean; lean.make_lean = lambda model: None"
    compare_runs(
        "The lean LoRA layer", "causal_lm.py", {"lora_r": 16, "per_device_train_batch_size": 4}, switch_off, args
    )
    switch_off = "import contextlib, rawloop.heap as heap; heap.tensors_off_the_heap = contextlib.nullcontext"
    flags = {"mixed_precision": None, "gradient_checkpointing": True, "max_grad_norm": 0, "learning_rate": 1e-4}
    compare_runs(
        "`tensors_off_the_heap`", "lomo_finetune.py", flags | {"per_device_train_batch_size": 8}, switch_off, args
    )


if __name__ == "__main__":
    main()
