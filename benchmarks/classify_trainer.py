"""The peer in `classify.py` and `classify_accuracy.py`: transformers.Trainer on the same model and rows."""

import json
import sys
from pathlib import Path

from harness import read_jsonl
from peers import train_and_time
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

folder, name, overrides = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(name)


def rows_of(file):
    rows = read_jsonl(folder / file)
    return [{**tokenizer(row["text"], truncation=True, max_length=128), "label": row["label"]} for row in rows]


train = rows_of("train.jsonl")
args = TrainingArguments(
    folder / "trainer", per_device_train_batch_size=32, save_strategy="no", report_to="none", **overrides
)
set_seed(args.seed)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len({row["label"] for row in train}))
trainer = Trainer(model, args, train_dataset=train, processing_class=tokenizer)
train_and_time(trainer, lambda batch: batch["attention_mask"].sum(), folder / "peer.json")
if (folder / "valid.jsonl").exists():
    output = trainer.predict(rows_of("valid.jsonl"))
    (folder / "accuracy.json").write_text(json.dumps((output.predictions.argmax(-1) == output.label_ids).mean().item()))
