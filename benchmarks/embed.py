"""Speed and memory of embed.py beside sentence-transformers' cached loss: a MiniLM in fp32, on the same steps.

python benchmarks/embed.py cmn.txt
python benchmarks/embed.py gsm8k/train.jsonl --anchor question --positive answer --batch 32 --texts 16 --steps 3
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, run_peer, run_recipe, write_jsonl
from transformers import AutoTokenizer

from rawloop import step_rows
from rawloop.data.columns import Column
from rawloop.data.prepare import text_rows
from rawloop.data.records import Source

MODEL, MAX_LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 256


def main():
    # `batch` is the rows in a step, and `texts` the most texts in one forward.
    args = options(__doc__, "pairs", anchor="0", positive="1", batch=128, texts=32, steps=4)
    columns = {"anchor": Column("anchor", args.anchor), "positive": Column("positive", args.positive)}
    rows = text_rows(Source(args.pairs), columns)
    pairs = [*zip(rows["anchor"], rows["positive"], strict=True)]
    tokenize = partial(AutoTokenizer.from_pretrained(MODEL), truncation=True, max_length=MAX_LENGTH)
    lengths = [sum(map(len, tokenize(list(pair))["input_ids"])) for pair in pairs]
    steps = [step_rows(step, size=len(pairs), batch_size=args.batch, seed=42) for step in range(args.steps)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "steps.json").write_text(json.dumps([[pairs[row] for row in step] for step in steps]))
        data = write_jsonl(folder / "rows.jsonl", [dict(zip(columns, pair, strict=True)) for pair in pairs])
        flags = {"model_name_or_path": MODEL, "data_path": data, "global_batch_size": args.batch}

        def ours():
            figures = run_recipe("embed.py", folder, flags, lengths, args.texts // 2, args.steps, args.threads)
            return figures | {"tokens": [sum(lengths[row] for row in step) for step in steps[1:]]}

        peer = partial(run_peer, "cached_ranking", folder, MODEL, threads=args.threads)
        tokens = round(args.texts * sum(lengths) / (2 * len(lengths)))  # as many as rawloop's forward has on average
        contenders = {
            "rawloop": ours,
            "sentence-transformers, cut by texts": partial(peer, {"mini_batch_size": args.texts}),
            "sentence-transformers, cut by tokens": partial(peer, {"mini_batch_num_tokens": tokens}),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
