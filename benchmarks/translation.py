"""Speed and memory of mbart_translate beside transformers.Trainer: 32 pairs a step, fp32, AdamW, clipping, dropout.

python benchmarks/translation.py newstest2019-ref.zho-CN.txt newstest2019-src.eng.txt
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import RECIPES, compare, read_jsonl, run_process, spread

from rawloop import step_rows
from rawloop.data.prepare import aligned_rows
from rawloop.data.records import Source
from rawloop.tasks.scratch_mbart import train_tokenizer
from rawloop.tasks.translation import set_languages

WIDTH, LAYERS, FEED_FORWARD, VOCABULARY, BATCH, SEED = 512, 6, 2048, 64_000, 32, 42


def prepare(folder, source, target, *, width=WIDTH, layers=LAYERS, vocabulary=VOCABULARY):
    """Write the pairs and a random mBART to `folder`, and return each pair's source and target length in tokens."""
    from transformers import MBartConfig, MBartForConditionalGeneration

    texts = aligned_rows(Source(source), Source(target), ("source", "target"))
    pairs = [{"source": texts["source"][row], "target": texts["target"][row]} for row in range(len(texts))]
    (folder / "pairs.json").write_text(json.dumps(pairs), encoding="utf-8")
    tokenizer = train_tokenizer(texts, 16_000)
    set_languages(tokenizer, "zh_CN", "en_XX")
    tokenizer.save_pretrained(folder / "model")
    shape = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
    config = MBartConfig(vocab_size=vocabulary, d_model=width, scale_embedding=True, decoder_start_token_id=2, **shape)
    MBartForConditionalGeneration(config).save_pretrained(folder / "model")
    encoded = [tokenizer(pair["source"], text_target=pair["target"]) for pair in pairs]
    return [(len(row["input_ids"]), len(row["labels"])) for row in encoded]


def recipe_command(folder, *flags):
    data = ["--model_name_or_path", folder / "model", "--data_path", folder / "pairs.json", "--eval_fraction", 0]
    run = ["--mixed_precision", "no", "--logging_steps", 1, "--seed", SEED, "--output_dir", folder / "run"]
    return [sys.executable, RECIPES / "mbart_translate.py", *data, *run, *flags]


def useful_flops(source, target):
    """Matrix products that one pair needs, forward and backward, with no padding."""
    per_source = LAYERS * (6 * WIDTH**2 + 2 * WIDTH * FEED_FORWARD)  # the decoder's keys and values included
    per_target = LAYERS * (6 * WIDTH**2 + 2 * WIDTH * FEED_FORWARD) + WIDTH * VOCABULARY
    attention = LAYERS * 2 * WIDTH * (source**2 + source * target + target**2 / 2)
    return 6 * (source * per_source + target * per_target + attention)


def matmul_rate(threads):
    """FLOP/s of torch's fp32 product of two large square matrices, at its best."""
    torch.set_num_threads(threads)
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def run_rawloop(folder, lengths, steps, threads):
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = ["--per_device_train_batch_size", BATCH, "--max_steps", steps, "--save_strategy", "no"]
    usage = run_process(recipe_command(folder, *flags), threads=threads)
    seconds = [line["seconds_per_step"] for line in read_jsonl(folder / "run" / "metrics.jsonl")[1:]]
    seen = [step_rows(step, size=len(lengths), batch_size=BATCH, seed=SEED) for step in range(1, steps)]
    flops = sum(useful_flops(*lengths[row]) for rows in seen for row in rows)
    tokens = [sum(sum(lengths[row]) for row in rows) for rows in seen]
    return usage | {"seconds": seconds, "tokens": tokens, "share": flops / sum(seconds) / matmul_rate(threads)}


def run_trainer(folder, variant, steps, threads):
    peer = Path(__file__).with_name("translation_trainer.py")
    usage = run_process([sys.executable, peer, folder, variant, steps], threads=threads)
    return usage | json.loads((folder / "trainer.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("target")
    # Trainer sorts 15 steps' worth of NTREX at a time. Timing 15 steps after the first covers long and short alike.
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lengths = prepare(folder, args.source, args.target)
        trainer = partial(run_trainer, folder, steps=args.steps, threads=args.threads)
        contenders = {
            "rawloop": partial(run_rawloop, folder, lengths, args.steps, args.threads),
            "Trainer, defaults": partial(trainer, "defaults"),
            "Trainer, grouped by length, 8 x 4": partial(trainer, "tuned"),
        }
        results = compare(contenders, args.rounds)
    print(f"\nrawloop's share of the matrix-product rate: {spread([run['share'] for run in results['rawloop']])}")


if __name__ == "__main__":
    main()
