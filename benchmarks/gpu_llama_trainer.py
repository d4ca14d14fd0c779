"""The peer in `gpu_llama.py`: Trainer on the same model and rows, with fp32 weights and bf16 autocast too."""

import sys
from pathlib import Path

import torch
from harness import read_jsonl
from peers import train_and_time
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

folder, size = Path(sys.argv[1]), int(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
options = {"bf16": True, "use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "report_to": "none"}
args = TrainingArguments(folder / "trainer", per_device_train_batch_size=size, num_train_epochs=1, **options)
collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(folder / "model"))
trainer = Trainer(model, args, collator, read_jsonl(folder / "rows.jsonl"))
train_and_time(trainer, lambda batch: batch["attention_mask"].sum(), folder / "peer.json")
