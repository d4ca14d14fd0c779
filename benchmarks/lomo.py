"""Speed and memory of lomo_finetune beside lomo-optim: SmolLM2-360M in fp32, with activation checkpointing.

Memory is the peak of a whole process, loading and saving included, above that of its imports, in multiples of the
weights. Pages mapped from files are left out. `--model random` needs no download. `--only plain,clipped` runs
just the loops whose names end so. `--share` and `--clipped_share` are rawloop's `--recompute_share`; the peer
recomputes every layer. With `--steps 1` that one step is timed, which suits very long steps.
"""

import json
import random
import shutil
import socket
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import RECIPES, options, read_jsonl, recipe_command, run_peer, run_process, spread

from rawloop.models.scratch import train_tokenizer

MODEL, WEIGHTS_GB, ROW_TOKENS = "HuggingFaceTB/SmolLM2-360M", 361_821_120 * 4 / 1e9, 256
RAWLOOP_FLAGS = {"plain": {"max_grad_norm": 0}, "clipped": {"max_grad_norm": 1}}
RAWLOOP_FLAGS["adalomo"] = {"max_grad_norm": 0, "optim": "adalomo"}
MODEL_IMPORTS = "import torch._dynamo, transformers.models.llama.modeling_llama, transformers.models.auto.modeling_auto"


def run_rawloop(folder, variant, args, share=1, ranks=1):
    """The first step is a run of its own, so that the memory peak includes a resume. The second half is timed."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = RAWLOOP_FLAGS[variant] | {
        "model_name_or_path": args.model,
        "data_path": folder / "rows.jsonl",
        "fsdp": ranks > 1,
    }
    flags |= {"per_device_train_batch_size": args.tokens // ROW_TOKENS, "recompute_share": share}
    flags |= {
        "learning_rate": 1e-4,
        "max_steps": args.steps,
        "logging_steps": args.steps // 2 or 1,
        "mixed_precision": None,
    }

    def launch(**more):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        command = recipe_command("lomo_finetune.py", folder, flags | more)
        envs = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        with ThreadPoolExecutor(ranks) as pool:
            return max(pool.map(lambda env: run_process(command, threads=args.threads, env=env)["private_gb"], envs))

    peak = max(launch(stop_after_step=1), launch()) if args.steps > 1 else launch()
    return {"seconds": [read_jsonl(folder / "run" / "metrics.jsonl")[-1]["seconds_per_step"]], "private_gb": peak}


def save_random_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152}
    config = LlamaConfig(**shape, num_attention_heads=15, num_key_value_heads=5, tie_word_embeddings=True)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    train_tokenizer(["a"], 300, decoder=True).save_pretrained(folder)
    return folder


def main():
    args = options(__doc__, tokens=256, steps=6, model=MODEL, only="", share=1.0, clipped_share=1.0)
    imports = (
        f"{MODEL_IMPORTS}; import runpy, time; runpy.run_path({str(RECIPES / 'lomo_finetune.py')!r}); time.sleep(1)"
    )
    ours_base = run_process([sys.executable, "-c", imports])["private_gb"]
    peer_base = run_process([sys.executable, "-c", f"{MODEL_IMPORTS}, lomo_optim, time; time.sleep(1)"])["private_gb"]
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(0)
        if args.model == "random":
            args.model = save_random_model(folder / "model")
        if args.device == "cuda":
            ours_base = peer_base = 0
        rows = [
            {"input_ids": draw.choices(range(100, 49_000), k=ROW_TOKENS)}
            for _ in range(args.steps * args.tokens // ROW_TOKENS)
        ]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        peer = partial(run_peer, "lomo_or_adamw", folder, args.model, threads=args.threads)
        contenders = {}
        for variant in RAWLOOP_FLAGS if args.tokens == ROW_TOKENS else ["plain", "clipped"]:
            contenders[f"rawloop, {variant}"] = partial(
                run_rawloop, folder, variant, args, args.clipped_share if variant == "clipped" else args.share
            )
            if variant != "adalomo":  # the peer's insists on CUDA
                contenders[f"lomo-optim, {variant}"] = partial(peer, variant, args.steps)
        if args.tokens == ROW_TOKENS:
            contenders["AdamW"] = partial(peer, "adamw", args.steps)
        if args.tokens == ROW_TOKENS and args.device == "cpu":
            contenders["rawloop, plain, each of two shards"] = partial(run_rawloop, folder, "plain", args, ranks=2)
        contenders = {
            name: contender for name, contender in contenders.items() if name.endswith((*args.only.split(","),))
        }

        seconds, memory = {name: [] for name in contenders}, {name: [] for name in contenders}
        for number in range(args.rounds):
            for name, contender in contenders.items():
                result = contender()
                seconds[name].append(statistics.mean(result["seconds"]))
                memory[name].append(
                    (result["private_gb"] - (ours_base if "rawloop" in name else peer_base)) / WEIGHTS_GB
                )
                print(f"round {number + 1}, {name}: {seconds[name][-1]:.1f} s, {memory[name][-1]:.2f}", flush=True)

    print("\n| Loop | s a step | Memory | rawloop's speed |\n|---|---|---|---|")
    for name in contenders:
        ours = seconds.get(name.replace("lomo-optim", "rawloop")) if "lomo-optim" in name else None
        ratio = spread([theirs / mine for theirs, mine in zip(seconds[name], ours, strict=True)]) if ours else ""
        print(f"| {name} | {spread(seconds[name], 1)} | {spread(memory[name])} | {ratio} |")


if __name__ == "__main__":
    main()
