"""Speed of causal_lm beside TRL with packing, on chats with one long system prompt: SmolLM2-135M-Instruct in fp32.

python benchmarks/shared_starts.py copa/train.jsonl seed_tasks.jsonl

The system prompt is the first 400 tokens of the tasks' instructions, and each chat is one question of COPA.
"""

import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, read_jsonl, run_peer, run_recipe, write_jsonl
from transformers import AutoTokenizer

MODEL, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16


def as_chat(row):
    question = f"{row['premise']} What was the {row['question']}?\n{row['choice1']}\n{row['choice2']}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": row[f"choice{row['label'] + 1}"]}]


def chats_with_one_system_prompt(args, tokenizer):
    instructions = "\n".join(task["instruction"] for task in read_jsonl(args.tasks))
    system = {"role": "system", "content": tokenizer.decode(tokenizer(instructions)["input_ids"][:400])}
    return [[system, *as_chat(row)] for row in read_jsonl(args.copa)[: BATCH * args.steps]]


def main():
    args = options(__doc__, "copa", "tasks", steps=2)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = chats_with_one_system_prompt(args, tokenizer)
    lengths = [len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In this form both loops train only the reply.
        rows = write_jsonl(folder / "rows.jsonl", [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
        flags = {"model_name_or_path": MODEL, "data_path": rows, "max_length": 512}
        contenders = {
            "rawloop": partial(run_recipe, "causal_lm.py", folder, flags, lengths, BATCH, args.steps, args.threads),
            "TRL with packing": partial(run_peer, "trl_sft", folder, MODEL, "packed-16", 1, threads=args.threads),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
