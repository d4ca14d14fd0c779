"""The four text objectives: rows, flags, and each loss written plainly, with no rawloop."""

import torch
import torch.nn.functional as F
import transformers
from launch import (
    CAUSAL_LM,
    CLASSIFY,
    DIRECTOR,
    TAG_TOKENS,
)
from safetensors.torch import load_file
from tiny import WORDS, random_pairs, save_tiny, write_jsonl

CLASS_WEIGHTS = torch.tensor([1.0, 3.0])
ROWS = [
    {"prompt": pair["zh"] + "\n", "completion": pair["en"], "text": pair["en"], "label": int(index % 3 == 0)}
    | {"spans": [[at, at + 2] for at in range(0, len(pair["en"]), 3) if pair["en"][at] == "b"]}
    for index, pair in enumerate(random_pairs(23))
]


def causal_terms(model, tokenizer, row, head):
    prompt = tokenizer(row["prompt"])["input_ids"]
    completion = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    loss = model(torch.tensor([prompt + completion]), labels=torch.tensor([[-100] * len(prompt) + completion])).loss
    return loss * len(completion), len(completion)


def classify_terms(model, tokenizer, row, head):
    logits = model(**tokenizer(row["text"], row["prompt"].strip(), return_tensors="pt")).logits
    weight = CLASS_WEIGHTS[row["label"]]
    return F.cross_entropy(logits, torch.tensor([row["label"]])) * weight, weight


def tagging_terms(model, tokenizer, row, head):
    labels = torch.tensor([int(word[0] == "b") for word in row["text"].split()])  # each word is one token
    logits = model(**tokenizer(row["text"], return_tensors="pt")).logits[0, 1:-1]
    return F.cross_entropy(logits, labels, CLASS_WEIGHTS, reduction="sum"), CLASS_WEIGHTS[labels].sum()


def director_terms(model, tokenizer, row, head):
    tokens = torch.tensor([*tokenizer(row["text"])["input_ids"], tokenizer.eos_token_id])
    output = model(tokens[None], labels=tokens[None], output_hidden_states=True)
    chances = head(output.hidden_states[-1][0, :-1]).sigmoid()
    is_next = F.one_hot(tokens[1:], chances.shape[1]).bool()
    class_loss = F.binary_cross_entropy(chances[is_next], torch.full((len(tokens) - 1,), float(row["label"])))
    total = output.loss + 0.2 * class_loss + (chances[~is_next] - 0.5).square().mean()
    return total * (len(tokens) - 1), len(tokens) - 1


WEIGHTED = {"class_weights": "1,3"}
CASES = {
    "causal_lm": (CAUSAL_LM, "llama", "AutoModelForCausalLM", causal_terms, {"max_new_tokens": 4}),
    "classify": (
        CLASSIFY,
        "bert",
        "AutoModelForSequenceClassification",
        classify_terms,
        WEIGHTED | {"text_column": "text", "text_pair_column": "prompt"},
    ),
    "tag_tokens": (TAG_TOKENS, "bert", "AutoModelForTokenClassification", tagging_terms, WEIGHTED),
    "director": (DIRECTOR, "gpt2", "AutoModelForCausalLM", director_terms, {"max_new_tokens": 4}),
}


def prepare_case(name, base_flags, folder, layers=2):
    """One layer is enough where runs are only compared with each other."""
    script, family, auto_class, terms, own = CASES[name]
    auto_class = getattr(transformers, auto_class)
    flags = base_flags | own | {"output_dir": folder / "run", "model_name_or_path": folder / "start"}
    save_tiny(flags["model_name_or_path"], family, auto_class, num_hidden_layers=layers)
    return script, flags | {"data_path": write_jsonl(folder / "rows.jsonl", ROWS)}, auto_class, terms


def load(folder, auto_class):
    model, head = auto_class.from_pretrained(folder).eval(), None
    if auto_class is transformers.AutoModelForCausalLM:
        head = torch.nn.Linear(32, model.config.vocab_size)
        saved = folder / "director_head.safetensors"
        head.load_state_dict(load_file(saved) if saved.exists() else {k: 0 * v for k, v in head.state_dict().items()})
    return model, transformers.AutoTokenizer.from_pretrained(folder), head


def mean_loss(terms, model, tokenizer, head, rows):
    losses, counts = zip(*(terms(model, tokenizer, row, head) for row in rows), strict=True)
    return sum(losses) / sum(counts)


ROWS_FOR_ANY_RECIPE = [
    {
        "prompt": pair["zh"],
        "completion": " " + pair["en"],
        "chosen": " " + pair["en"],
        "rejected": " ku ku",
        "label": at % 2,
    }
    | {"text": pair["en"], "answer": 7, "wanted": WORDS[at][0]}
    for at, pair in enumerate(random_pairs(8, 8))
]
SAMPLING = {"num_generations": 4, "max_new_tokens": 6}
ONLY_IN_FULL_RECIPES = {"eval_fraction": None, "logging_steps": None}


# Edits for grpo.py and grpo_agent.py, whose rows then need a field `wanted`.
OWN_REWARD = 'def reward(reply, row): return float(row["wanted"] in reply)'
ENVIRONMENT = """
def respond(messages, row):
    return None if row["rng"].random() < 0.3 else "ba " * (len(messages[-1]["content"]) % 3) + "be"

def reward(messages, row):
    return sum(row["wanted"] in turn["content"] for turn in messages if turn["role"] == "assistant")
"""
