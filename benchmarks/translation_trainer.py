"""The peer in `translation.py`: transformers.Trainer on the same model and pairs, with its defaults or tuned."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


def main(folder, variant, steps):
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(folder / "model"),
        AutoTokenizer.from_pretrained(folder / "model"),
    )
    pairs = json.loads((folder / "pairs.json").read_text(encoding="utf-8"))
    rows = [dict(tokenizer(pair["source"], text_target=pair["target"])) for pair in pairs]
    ends, tokens = [], [0]

    def count_tokens(module, args, batch):
        tokens[-1] += int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum())

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())
            tokens.append(0)

    model.register_forward_pre_hook(count_tokens, with_kwargs=True)
    batching = {"per_device_train_batch_size": 32}
    if variant == "tuned":
        batching = {
            "per_device_train_batch_size": 8,
            "gradient_accumulation_steps": 4,
            "train_sampling_strategy": "group_by_length",
        }
    args = TrainingArguments(folder / "trainer", max_steps=steps, save_strategy="no", report_to="none", **batching)
    collator = DataCollatorForSeq2Seq(tokenizer, model)
    Trainer(model, args, data_collator=collator, train_dataset=rows, callbacks=[Clock()]).train()
    seconds = [end - start for start, end in pairwise(ends)]
    (folder / "trainer.json").write_text(json.dumps({"seconds": seconds, "tokens": tokens[1:-1]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
