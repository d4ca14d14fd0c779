"""The peer in `distill.py`: TRL's GKDTrainer, with the forward KL on fixed text. DistillationTrainer only samples."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from harness import read_jsonl
from peers import train_and_time
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.gkd import GKDConfig, GKDTrainer

folder, names, (rows, accumulation) = Path(sys.argv[1]), sys.argv[2:4], map(int, sys.argv[4:6])
args = GKDConfig(
    folder / "trl",
    lmbda=0.0,
    beta=0.0,
    per_device_train_batch_size=rows,
    gradient_accumulation_steps=accumulation,
    train_sampling_strategy="sequential",
    num_train_epochs=1,
    learning_rate=5e-5,
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
# The collator wants a prompt, but takes the tokens and their mask as they are given.
data = Dataset.from_list([row | {"prompt": ""} for row in read_jsonl(folder / "in_order.jsonl")])
trainer = GKDTrainer(
    student, teacher, args, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(names[0])
)
result = folder / "peer.json"
train_and_time(trainer, lambda batch: batch["attention_mask"].sum(), result)
losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
result.write_text(json.dumps(json.loads(result.read_text()) | {"losses": losses}))
