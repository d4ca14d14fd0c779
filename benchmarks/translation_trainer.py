"""The peer in `translation.py`: transformers.Trainer on the same model and pairs, with its defaults or tuned."""

import json
import sys
from pathlib import Path

from peers import train_and_time
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)


def main(folder, steps, variant):
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(folder / "model"),
        AutoTokenizer.from_pretrained(folder / "model"),
    )
    pairs = json.loads((folder / "pairs.json").read_text(encoding="utf-8"))
    rows = [dict(tokenizer(pair["source"], text_target=pair["target"])) for pair in pairs]
    batching = {"per_device_train_batch_size": 32}
    if variant == "tuned":
        batching = {
            "per_device_train_batch_size": 8,
            "gradient_accumulation_steps": 4,
            "train_sampling_strategy": "group_by_length",
        }
    args = TrainingArguments(folder / "trainer", max_steps=steps, save_strategy="no", report_to="none", **batching)
    collator = DataCollatorForSeq2Seq(tokenizer, model)
    trainer = Trainer(model, args, data_collator=collator, train_dataset=rows)
    train_and_time(trainer, lambda b: b["attention_mask"].sum() + (b["labels"] != -100).sum(), folder / "peer.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
