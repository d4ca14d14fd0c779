"""The peers in `post_training.py`: TRL's DPOTrainer, RewardTrainer and GRPOTrainer on the same model and rows."""

import json
import sys
import time
from pathlib import Path

import trl
from datasets import Dataset
from harness import read_jsonl
from transformers import TrainerCallback

from rawloop.recipes.grpo import reward

folder, model, method, rows, max_new_tokens = Path(sys.argv[1]), *sys.argv[2:4], *map(int, sys.argv[4:6])
data, times = Dataset.from_list(read_jsonl(folder / "rows.jsonl")), []
common = {"num_train_epochs": 1, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
common |= {"output_dir": folder / "trl", "report_to": "none", "model_init_kwargs": {"dtype": "float32"}}


class Clock(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        times.append(time.perf_counter())

    on_step_end = on_step_begin


def rewards(completions, answer, **_):
    return [reward(reply[0]["content"], {"answer": right}) for reply, right in zip(completions, answer, strict=True)]


if method == "grpo":
    config = trl.GRPOConfig(per_device_train_batch_size=8 * rows, max_completion_length=max_new_tokens, **common)
    trainer = trl.GRPOTrainer(model, rewards, config, data)
else:
    kind, settings = (trl.DPOTrainer, trl.DPOConfig) if method == "dpo" else (trl.RewardTrainer, trl.RewardConfig)
    trainer = kind(
        model, args=settings(per_device_train_batch_size=rows, max_length=2048, **common), train_dataset=data
    )
trainer.add_callback(Clock())
trainer.train()
(folder / "peer.json").write_text(json.dumps({"seconds": times[-1] - times[0]}))
