"""What starting and saving cost: SmolLM2-360M with AdamW, on the CPU.

python benchmarks/start_and_save.py save OLD_CLONE    # how long a save holds the loop, beside release 0.1.0's
python benchmarks/start_and_save.py start OLD_CLONE   # a rank's own host memory until the model is sharded
python benchmarks/start_and_save.py experts OLD_CLONE # the same for a random Mixtral in bf16
"""

import json
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import RECIPES, options, run_process, spread, write_jsonl

MODEL, WEIGHTS_GB = "HuggingFaceTB/SmolLM2-360M", 361_821_120 * 4 / 1e9
# Each save finishes before the next step, as when saves are minutes apart.
SAVE = """
import inspect, sys, time, torch, transformers, rawloop
rawloop.ddp_setup()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
options = {"background": True} if "background" in inspect.signature(rawloop.save_checkpoint).parameters else {}
seconds = []
for step in (1, 2, 3):
    model(tokens := torch.ones(1, 8, dtype=torch.long), labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    start = time.perf_counter()
    rawloop.save_checkpoint(sys.argv[1], step, model, optimizer, keep=1, **options)
    seconds.append(time.perf_counter() - start)
    if options:
        rawloop.checkpoint.writer.wait_for_save()
open(sys.argv[1] + "/seconds", "w").write(str(seconds))
"""
# The recipe runs until it would build its optimizer.
START = """
import runpy, sys, time, torch
def stop(*args, **options):
    time.sleep(0.5)
    torch.distributed.barrier()
    sys.exit()
torch.optim.AdamW.__init__ = stop
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def save_seconds(clone):
    with tempfile.TemporaryDirectory() as folder:
        run_process([sys.executable, "-P", "-c", SAVE, folder, MODEL], env={"PYTHONPATH": str(clone)})
        return json.loads(Path(folder, "seconds").read_text())


def start_gb(clone, ranks, model):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        probe.close()
        data = write_jsonl(Path(folder, "rows.jsonl"), [{"input_ids": [5, 6, 7]}] * 8)
        flags = [f"--model_name_or_path={model}", f"--data_path={data}", f"--output_dir={folder}/run", "--fsdp"]
        command = [sys.executable, "-P", "-c", START, Path(clone, "recipes/causal_lm.py"), *flags]
        envs = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank), "PYTHONPATH": str(clone)} for rank in range(ranks)]
        with ThreadPoolExecutor(ranks) as pool:
            return max(pool.map(lambda env: run_process(command, threads=1, env=env)["private_gb"], envs))


def tiny_model(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    shape = {"hidden_size": 30, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def mixtral(folder, width):
    """Write a Mixtral of 12 layers, and return its folder."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig

    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 12, "num_attention_heads": 8}
    model = AutoModelForCausalLM.from_config(MixtralConfig(vocab_size=49152, **shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def experts(args, clones):
    with tempfile.TemporaryDirectory() as folder:
        large, tiny = (mixtral(Path(folder, str(width)), width) for width in (512, 16))
        print(f"{(large / 'model.safetensors').stat().st_size / 1e9:.2f} GB of weights, on {args.ranks} ranks")
        for name, clone in zip(("now", "old clone"), clones.values(), strict=True):
            floor = start_gb(clone, args.ranks, tiny)
            above = [start_gb(clone, args.ranks, large) - floor for _ in range(args.rounds)]
            print(f"{name}: {spread(above)} GB a rank", flush=True)


def main():
    args = options(__doc__, "part", "old_clone", ranks=4)
    clones = {"now": RECIPES.parent, "0.1.0": os.path.abspath(args.old_clone)}
    if args.part == "experts":
        return experts(args, clones)
    if args.part == "save":
        now, old = zip(*([save_seconds(clone) for clone in clones.values()] for _ in range(args.rounds)), strict=True)
        print("| Save | Seconds held | In 0.1.0 | Ratio |\n|---|---|---|---|")
        for number, (mine, theirs) in enumerate(zip(zip(*now, strict=True), zip(*old, strict=True), strict=True), 1):
            ratios = [one / other for one, other in zip(mine, theirs, strict=True)]
            print(f"| {number} | {spread(mine)} | {spread(theirs)} | {spread(ratios)} |")
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, clone in clones.items():
            above = start_gb(clone, args.ranks, MODEL) - start_gb(clone, args.ranks, tiny_model(folder))
            print(f"{name}: {above:.2f} GB on each of {args.ranks} ranks, {above / WEIGHTS_GB:.2f} of the fp32 weights")


if __name__ == "__main__":
    main()
