"""Held-out accuracy of DPO or the reward model beside TRL's, on the same budget: SmolLM2-135M-Instruct with LoRA.

python benchmarks/preference_accuracy.py dpo qa-feedback/train.jsonl qa-feedback/dev.jsonl
python benchmarks/preference_accuracy.py reward_model qa-feedback/train.jsonl qa-feedback/dev.jsonl

Both make one pass over the first `--pairs` pairs, eight a step. To suit a CPU, a prompt keeps only its question.
"""

import json
import tempfile
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_peer, run_process, write_jsonl
from post_training import MODEL

RATES = {"dpo": 1e-4, "reward_model": 3e-4}


def questions_only(rows):
    return [row | {"prompt": "Question:" + row["prompt"].rpartition("Question:")[2]} for row in rows]


def main():
    args = options(__doc__, "method", "train", "valid", pairs=200)
    with tempfile.TemporaryDirectory() as name:
        folder, rate = Path(name), RATES[args.method]
        flags = {
            "data_path": write_jsonl(folder / "train.jsonl", questions_only(read_jsonl(args.train)[: args.pairs])),
            "eval_data_path": write_jsonl(folder / "valid.jsonl", questions_only(read_jsonl(args.valid))),
            "eval_fraction": None,
            "model_name_or_path": MODEL,
            "lora_r": 16,
            "lora_dropout": 0,
            "learning_rate": rate,
            "lr_scheduler_type": "linear",
            "warmup_steps": 0,
            "weight_decay": 0,
            "num_train_epochs": 1,
            "global_batch_size": 8,
            "per_device_train_batch_size": 2,
        }
        run_process(recipe_command(f"{args.method}.py", folder, flags), threads=args.threads)
        ours = json.loads((folder / "run" / "results.json").read_text())
        print(f"rawloop: accuracy {ours['eval_accuracy']:.3f}, loss {ours['eval_loss']:.3f}", flush=True)
        theirs = run_peer("preference_accuracy_trl.py", folder, MODEL, args.method, rate, threads=args.threads)
        print(f"TRL: accuracy {theirs['accuracy']:.3f}, loss {theirs['loss']:.3f}")


if __name__ == "__main__":
    main()
