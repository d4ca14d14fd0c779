"""Speed and memory of classify beside transformers.Trainer: a multilingual MiniLM in fp32, 32 rows of NSMC a step.

python benchmarks/classify.py ratings_train.txt
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, run_peer, run_recipe
from transformers import AutoTokenizer

from rawloop.data.columns import Column
from rawloop.data.prepare import text_rows
from rawloop.data.records import Source

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def write_rows(source, target):
    """Give both loops the same rows, as JSON Lines. Return the texts."""
    rows = text_rows(Source(source), {"text": Column("text", "document"), "label": Column("label", "label")})
    pairs = zip(rows["text"], rows["label"], strict=True)
    target.write_text("".join(json.dumps({"text": text, "label": int(label)}) + "\n" for text, label in pairs))
    return list(rows["text"])


def main():
    # Trainer sorts 50 steps' worth of rows at a time. Timing 50 steps after the first covers long and short alike.
    args = options(__doc__, "ratings", steps=51)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = write_rows(args.ratings, folder / "train.jsonl")
        lengths = [*map(len, AutoTokenizer.from_pretrained(MODEL)(texts, truncation=True, max_length=128)["input_ids"])]
        flags = {"model_name_or_path": MODEL, "data_path": folder / "train.jsonl", "max_length": 128}
        peer = partial(run_peer, "trainer_classify", folder, MODEL, threads=args.threads)
        grouped = {"max_steps": args.steps, "train_sampling_strategy": "group_by_length"}
        ours, steps = partial(run_recipe, "classify.py", folder), (lengths, 32, args.steps, args.threads)
        contenders = {
            "rawloop": partial(ours, flags, *steps),
            "rawloop, compiled": partial(ours, flags | {"torch_compile": True}, *steps),
            "Trainer, defaults": partial(peer, {"max_steps": min(args.steps, 8)}),  # its steps are alike
            "Trainer, grouped by length": partial(peer, grouped),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
