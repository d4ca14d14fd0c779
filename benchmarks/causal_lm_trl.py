"""The peer in `causal_lm.py`, `lora.py` and `shared_starts.py`: TRL's SFTTrainer on the same rows."""

import sys
from pathlib import Path

from datasets import Dataset
from harness import read_jsonl
from peers import train_and_time
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

folder, model, variant, epochs = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
batch_size, accumulation = {"padded": (8, 1), "single": (1, 8), "packed": (2, 1), "packed-16": (2, 8)}[variant]
args = SFTConfig(
    folder / "trl",
    per_device_train_batch_size=batch_size,
    gradient_accumulation_steps=accumulation,
    packing=variant.startswith("packed"),
    max_length=512,
    num_train_epochs=epochs,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
rows = Dataset.from_list(read_jsonl(folder / "rows.jsonl"))
trainer = SFTTrainer(model, args, train_dataset=rows, peft_config=lora if "lora" in sys.argv[5:] else None)
train_and_time(
    trainer,
    lambda batch: batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel(),
    folder / "peer.json",
)
