"""Speed of causal_lm on random models of about 100M weights in the proportions of Qwen3.5 and gpt-oss, in fp32.

python benchmarks/families.py qwen3_5 chats copa/train.jsonl seed_tasks.jsonl
python benchmarks/families.py gpt_oss tasks copa/train.jsonl seed_tasks.jsonl

The rows are the chats of shared_starts.py, or the tasks of causal_lm.py, which share nothing. TRL does not pack here,
because without a GPU's kernels a hybrid's state would then pass from row to row. `--checkout` adds the recipe of
another checkout of rawloop, and `--trl 0` leaves TRL out.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from causal_lm import first_tasks, lengths_of
from harness import compare, options, run_peer, run_recipe, write_jsonl
from shared_starts import BATCH, MODEL, chats_with_one_system_prompt
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# Qwen3.5-0.8B at half its width and depth, and gpt-oss-20b at an eleventh of its width and half its depth.
QWEN = {"model_type": "qwen3_5_text", "hidden_size": 512, "intermediate_size": 1792, "tie_word_embeddings": True}
QWEN |= {"num_attention_heads": 4, "head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
GPT_OSS = {"model_type": "gpt_oss", "hidden_size": 256, "intermediate_size": 256, "num_local_experts": 32}
GPT_OSS |= {"num_attention_heads": 6, "head_dim": 64}
SHAPES = {"qwen3_5": QWEN, "gpt_oss": GPT_OSS}


def random_model(family, tokenizer):
    common = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**SHAPES[family], **common, num_hidden_layers=12, num_key_value_heads=1)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def run_checkout(checkout, *arguments):
    with patch.dict(os.environ, PYTHONPATH=str(checkout)):
        return run_recipe(checkout / "recipes/causal_lm.py", *arguments)


def main():
    args = options(__doc__, "family", "rows", "copa", "tasks", steps=2, checkout="", trl=1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if args.rows == "chats":
        chats = chats_with_one_system_prompt(args, tokenizer)
        rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
        lengths, batch_size = [len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats], BATCH
        peers = {"TRL, 8 batches of 2": "padded-16"}
    else:
        rows = first_tasks(args.tasks)
        lengths, batch_size = lengths_of(rows, tokenizer), 8
        peers = {"TRL, padded batch 8": "padded", "TRL, 8 batches of 1": "single"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in (random_model(args.family, tokenizer), tokenizer):
            part.save_pretrained(folder / "model")
        flags = {"model_name_or_path": folder / "model", "data_path": write_jsonl(folder / "rows.jsonl", rows)}
        flags |= {"max_length": 512, "apply_chat_template": args.rows == "chats"}
        ours = folder, flags, lengths, batch_size, len(rows) // batch_size, args.threads
        contenders = {"rawloop": partial(run_recipe, "causal_lm.py", *ours)}
        if args.checkout:
            contenders[args.checkout] = partial(run_checkout, Path(args.checkout).resolve(), *ours)
        for title, variant in peers.items() if args.trl else ():
            contenders[title] = partial(run_peer, "trl_sft", folder, folder / "model", variant, 1, threads=args.threads)
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
