"""The peers in `preference_accuracy.py`: TRL's DPOTrainer and RewardTrainer, on the rows in the order given."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from harness import read_jsonl
from peft import LoraConfig

folder, model, method, rate = Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4])
batch, seed = map(int, sys.argv[5:7])
train, valid = (Dataset.from_list(read_jsonl(folder / f"{split}.jsonl")) for split in ("in_order", "valid"))
kind, settings, task, accuracy = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig, "CAUSAL_LM", "eval_rewards/accuracies"),
    "reward_model": (trl.RewardTrainer, trl.RewardConfig, "SEQ_CLS", "eval_accuracy"),
}[method]
args = settings(
    folder / "trl",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=1,  # TRL averages its batches' accuracies, so they must be of one size
    gradient_accumulation_steps=batch // 4,
    train_sampling_strategy="sequential",
    seed=seed,
    learning_rate=rate,
    num_train_epochs=1,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
lora = LoraConfig(task_type=task, r=16, lora_alpha=32, target_modules="all-linear")
trainer = kind(model, args=args, train_dataset=train, eval_dataset=valid, peft_config=lora)
trainer.train()
trainer.evaluate()
metrics = trainer.state.log_history[-1]
(folder / "peer.json").write_text(json.dumps({"accuracy": metrics[accuracy], "loss": metrics["eval_loss"]}))
