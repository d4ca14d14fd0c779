"""causal_lm beside Trainer on a Llama of 1.2B random weights, in bf16, with no download.

python benchmarks/gpu_llama.py --device cuda

Instruction rows have log-normal lengths with a median of 200 tokens, half of them trained. Long rows have 2,048.
`--layers 1 --width 64 --steps 3` tries the script on a CPU.
"""

import random
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from harness import compare, options, read_jsonl, run_peer, run_recipe, write_jsonl
from transformers import LlamaConfig, LlamaForCausalLM, logging

from rawloop.models.scratch import train_tokenizer


def save_model(folder, args):
    shape = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_hidden_layers": args.layers}
    shape |= {"num_attention_heads": args.width // 64, "num_key_value_heads": max(args.width // 256, 1)}
    config = LlamaConfig(
        **shape, vocab_size=args.width * 501 // 8, tie_word_embeddings=True, max_position_embeddings=2048
    )
    with torch.device(args.device):
        LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    train_tokenizer(["a"], 300, decoder=True).save_pretrained(folder)
    torch.cuda.empty_cache()


def main():
    args = options(__doc__, layers=16, width=2048, steps=12, threads=8)
    draw = random.Random(0)
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model", args)
        for kind, size in (("Instruction rows", 16), ("Long rows", 4)):
            lengths = [
                min(int(draw.lognormvariate(5.3, 0.7)) + 2, 1024) if size > 4 else 2048
                for _ in range(size * args.steps)
            ]
            tokens = [draw.choices(range(3, 256), k=length) for length in lengths]
            prompts = [length // 2 * (size > 4) for length in lengths]
            rows = [
                {"input_ids": row, "labels": [-100] * cut + row[cut:]} for row, cut in zip(tokens, prompts, strict=True)
            ]
            flags = {"model_name_or_path": folder / "model", "data_path": write_jsonl(folder / "rows.jsonl", rows)}
            flags |= {"max_length": 2048, "mixed_precision": "bf16"}
            contenders = {
                "rawloop": partial(run_recipe, "causal_lm.py", folder, flags, lengths, size, args.steps, args.threads)
            }
            if find_spec("accelerate") and size > 4:
                contenders["Trainer"] = partial(run_peer, "gpu_llama_trainer.py", folder, size, threads=args.threads)
            print(f"\n{kind}, {size} a step")
            compare(contenders, args.rounds)
            if used := [line["mfu"] for line in read_jsonl(folder / "run/metrics.jsonl")[2:] if "mfu" in line]:
                print(f"rawloop's utilisation: {sum(used) / len(used):.1%}")


if __name__ == "__main__":
    main()
