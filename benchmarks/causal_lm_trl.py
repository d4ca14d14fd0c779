"""The peer in `causal_lm.py`: TRL's SFTTrainer on the same model and rows, padded or packed."""

import sys
from pathlib import Path

from datasets import Dataset
from harness import read_jsonl
from peers import train_and_time
from trl import SFTConfig, SFTTrainer

folder, model, variant, epochs = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
packed = variant == "packed"
args = SFTConfig(
    folder / "trl",
    per_device_train_batch_size=2 if packed else 8,
    packing=packed,
    max_length=512,
    num_train_epochs=epochs,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(read_jsonl(folder / "rows.jsonl")))
train_and_time(
    trainer,
    lambda batch: batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel(),
    folder / "peer.json",
)
