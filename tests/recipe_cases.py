"""A short run of each recipe on a tiny model."""

import pytest
import transformers
import yaml
from launch import DPO, EMBED, LOMO, REWARD_MODEL, TRANSLATE
from sixteen_bits import INPUTS, NEEDS
from sixteen_bits import RECIPES as STORED_IN_16_BITS
from text_cases import CASES, prepare_case
from tiny import random_pairs, save_tiny, write_jsonl

RECIPES = ["mbart_translate", *CASES, "lomo", "adalomo", "video_diffusion", "vision_language", "dpo", "reward_model"]
RECIPES += ["embed"]


def recipe(name, base_flags, folder, layers=2):
    base_flags = base_flags | {"max_steps": 4, "eval_fraction": 0.2, "output_dir": folder / "run"}
    if name == "mbart_translate":
        return TRANSLATE, base_flags
    if name in ("dpo", "reward_model"):
        sample = {"model_name_or_path": None, "data_path": None, "eval_fraction": 0.01, "scratch_width": 32}
        return DPO if name == "dpo" else REWARD_MODEL, base_flags | sample
    if name == "embed":
        return EMBED, base_flags | embed_flags(folder, layers)
    if name in NEEDS:
        for package in NEEDS[name]:
            pytest.importorskip(package)
        script, model, data, own = STORED_IN_16_BITS[name]
        own = own | ({"cache_latents": True} if name == "video_diffusion" else {})
        return script, base_flags | own | {"model_name_or_path": INPUTS / model, "data_path": INPUTS / data}
    script, flags, _, _ = prepare_case(name if name in CASES else "causal_lm", base_flags, folder, layers)
    lomo = {"optim": name, "per_device_train_batch_size": 7, "mixed_precision": None, "max_new_tokens": None}
    return (script, flags) if name in CASES else (LOMO, flags | lomo)


def exact_flags(script):
    return {"disable_dropout": True} | ({} if script == LOMO else {"optim": "sgd"})


ASKED_AND_TOLD = [(pair["zh"], pair["en"]) for pair in random_pairs(14, longest=9)]
QUESTIONS = [
    {"image": f"{at}.png", "question": asked, "answer": told} for at, (asked, told) in enumerate(ASKED_AND_TOLD[:5])
]
TEXTS = [{"prompt": asked, "completion": told} for asked, told in ASKED_AND_TOLD[5:]]


def vision_flags(base, folder):
    """One image row in a step of three, so that of two ranks one has an image and the other has none."""
    datasets = {
        name: {"data_path": str(base / f"{name}.jsonl"), "weight": weight}
        for name, weight in (("questions", 1), ("texts", 2))
    }
    run = {"global_batch_size": 3, "max_steps": 4, "learning_rate": "1e-2", "logging_steps": 1, "eval_fraction": 0}
    sections = {
        "model": {"pretrained": str(base / "llava")},
        "datasets": datasets,
        "run": run | {"mixed_precision": "no"},
    }
    (folder / "stage.yaml").write_text(yaml.safe_dump(sections))
    return {"cfg-path": folder / "stage.yaml", "output_dir": folder / "run", "max_new_tokens": 3}


def video_flags(base, folder):
    flags = {"base_model_path": base / "pipeline", "data_path": base / "train.csv", "output_dir": folder / "run"}
    flags |= {"target_height": 32, "target_width": 48, "train_frame_num_range": "5,9", "max_text_seq_length": 8}
    flags |= {"dot_radius": 48, "point_keep_ratio": 0.8, "text_mask_ratio": 0.3, "mixed_precision": "no"}
    flags |= {"global_batch_size": 3, "train_batch_size": 2, "max_train_steps": 3, "learning_rate": 1e-2}
    return flags | {"logging_steps": 1, "eval_fraction": 0, "num_inference_steps": 2}


SEARCHES = [
    {
        "query": pair["zh"],
        "positive": pair["en"],
        "negatives": [f"{word} {pair['en']}" for word in ("ba", "ko")[: at % 3]],
    }
    for at, pair in enumerate(random_pairs(23, longest=12))
]


def embed_flags(folder, layers=1):
    base = save_tiny(folder / "start", "bert", transformers.AutoModel, num_hidden_layers=layers)
    return {"model_name_or_path": base, "data_path": write_jsonl(folder / "rows.jsonl", SEARCHES)}
