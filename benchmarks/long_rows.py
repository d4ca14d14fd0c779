"""causal_lm beside a plain padded loop, on rows that are long and much alike: a random 12-layer Llama of width 384.

python benchmarks/long_rows.py --shortest 900 --longest 1024 --rows 6
python benchmarks/long_rows.py --shortest 1500 --longest 2048 --rows 8

Both loops train every token of the same rows at each step, in fp32, with fused AdamW and clipping.
"""

import random
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, run_peer, run_recipe, write_jsonl
from transformers import LlamaConfig, LlamaForCausalLM

from rawloop import step_rows
from rawloop.models.scratch import train_tokenizer


def main():
    args = options(__doc__, shortest=900, longest=1024, rows=6, steps=4, vocabulary=32_000)
    draw = random.Random(0)
    lengths = [draw.randint(args.shortest, args.longest) for _ in range(args.rows * args.steps)]
    rows = [{"input_ids": draw.choices(range(3, args.vocabulary), k=length)} for length in lengths]
    in_order = [step_rows(step, size=len(rows), batch_size=args.rows, seed=42) for step in range(args.steps)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shape = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 6}
        config = LlamaConfig(**shape, vocab_size=args.vocabulary, max_position_embeddings=args.longest)
        LlamaForCausalLM(config).save_pretrained(folder / "model")
        train_tokenizer(["a"], 300, decoder=True).save_pretrained(folder / "model")
        write_jsonl(folder / "steps.jsonl", [[rows[row]["input_ids"] for row in step] for step in in_order])
        flags = {"model_name_or_path": folder / "model", "data_path": write_jsonl(folder / "rows.jsonl", rows)}
        flags["max_length"] = args.longest
        ours, steps = partial(run_recipe, "causal_lm.py", folder), (lengths, args.rows, args.steps, args.threads)
        contenders = {
            "rawloop": partial(ours, flags, *steps),
            "rawloop, compiled": partial(ours, flags | {"torch_compile": True}, *steps),
            "Plain padded loop": partial(run_peer, "padded_loop", folder, threads=args.threads),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
