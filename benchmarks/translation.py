"""Speed and memory of mbart_translate beside transformers.Trainer: 32 pairs a step, fp32, AdamW, clipping, dropout.

python benchmarks/translation.py newstest2019-ref.zho-CN.txt newstest2019-src.eng.txt

Without the two files it makes up sentences of about those lengths.
"""

import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import compare, draw_chart, options, run_peer, run_recipe, spread

from rawloop.data.prepare import aligned_rows
from rawloop.data.records import Source
from rawloop.text.scratch_mbart import train_tokenizer
from rawloop.text.translation import set_languages

WIDTH, LAYERS, FEED_FORWARD, VOCABULARY, BATCH = 512, 6, 2048, 64_000, 32


def prepare(folder, source, target):
    """Write the pairs and a random mBART to `folder`, and return each pair's source and target length in tokens."""
    from transformers import MBartConfig, MBartForConditionalGeneration

    texts = aligned_rows(Source(source), Source(target), ("source", "target"))
    pairs = [{"source": texts["source"][row], "target": texts["target"][row]} for row in range(len(texts))]
    (folder / "pairs.json").write_text(json.dumps(pairs), encoding="utf-8")
    tokenizer = train_tokenizer(texts, 16_000)
    set_languages(tokenizer, "zh_CN", "en_XX")
    tokenizer.save_pretrained(folder / "model")
    shape = {"layers": LAYERS, "attention_heads": WIDTH // 64, "ffn_dim": FEED_FORWARD}
    shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
    config = MBartConfig(vocab_size=VOCABULARY, d_model=WIDTH, scale_embedding=True, decoder_start_token_id=2, **shape)
    MBartForConditionalGeneration(config).save_pretrained(folder / "model")
    encoded = [tokenizer(pair["source"], text_target=pair["target"]) for pair in pairs]
    return [(len(row["input_ids"]), len(row["labels"])) for row in encoded]


def made_up_files(folder):
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=5)) for _ in range(4000)]
    lengths = [min(round(draw.lognormvariate(3.2, 0.5)), 120) for _ in range(2000)]
    for name in ("source.txt", "target.txt"):
        (folder / name).write_text("".join(" ".join(draw.choices(words, k=length)) + "\n" for length in lengths))
    return str(folder / "source.txt"), str(folder / "target.txt")


def files_in(folder):
    return {"model_name_or_path": folder / "model", "data_path": folder / "pairs.json"}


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
    result = run_recipe("mbart_translate.py", folder, files_in(folder), [*map(sum, lengths)], BATCH, steps, threads)
    flops = sum(useful_flops(*lengths[row]) for rows in result["rows"] for row in rows)
    return result | {"share": flops / sum(result["seconds"]) / matmul_rate(threads)}


def main():
    # Trainer sorts 15 steps' worth of NTREX at a time. Timing 15 steps after the first covers long and short alike.
    args = options(__doc__, "source?", "target?", steps=16, chart="")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lengths = prepare(folder, *([args.source, args.target] if args.target else made_up_files(folder)))
        trainer = partial(run_peer, "trainer_translate", folder, args.steps, threads=args.threads)
        contenders = {
            "rawloop": partial(run_rawloop, folder, lengths, args.steps, args.threads),
            "Trainer, defaults": partial(trainer, "defaults"),
            "Trainer, grouped by length, 8 x 4": partial(trainer, "tuned"),
        }
        results = compare(contenders, args.rounds)
    if args.chart:
        draw_chart(results, f"mBART translation, 32 pairs a step, fp32, on {args.device}", args.chart)
    if args.device == "cpu":
        print(f"\nrawloop's share of the matrix-product rate: {spread([run['share'] for run in results['rawloop']])}")


if __name__ == "__main__":
    main()
