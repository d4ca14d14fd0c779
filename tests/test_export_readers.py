"""transformers 4.57.6, installed in the folder RAWLOOP_TRANSFORMERS_4 (see .ci/run), reads an export as 5 does."""

import json
import os
import sys

import pytest
import torch
import transformers
import transformers_4
from launch import CAUSAL_LM, CLASSIFY, ROOT, TRANSLATE, VISION, run, train
from tiny import save_tiny, t5_tokenizer, tiny_seq2seq, write_jsonl

import rawloop as rl
from rawloop.run import export_model

OLDER = os.environ.get("RAWLOOP_TRANSFORMERS_4")
pytestmark = [
    pytest.mark.skipif(not OLDER, reason="RAWLOOP_TRANSFORMERS_4 is not set"),
    pytest.mark.xdist_group("4"),
    pytest.mark.slow,
]

BASES = {
    "llama": transformers.AutoModelForCausalLM,
    "qwen": transformers.AutoModelForCausalLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bert": transformers.AutoModelForSequenceClassification,
    "llava": transformers.AutoModelForImageTextToText,
}
CHATS = [{"messages": [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be bi"}]}] * 2
PAIRS, LABELLED = [{"zh": "ba be", "en": "bi bo"}] * 2, [{"text": "ba", "label": name} for name in ("x", "y", "z")]
# The script, its rows and its flags. A name that is no base's is trained from scratch.
RUNS = {
    "llama": (CAUSAL_LM, CHATS, {"export_dtype": "bf16", "max_shard_size": "20KB"}),
    "qwen": (CAUSAL_LM, CHATS, {"lora_r": 2}),
    "t5": (TRANSLATE, PAIRS, {}),
    "bert": (CLASSIFY, LABELLED, {}),
    "new llama": (CAUSAL_LM, CHATS, {}),
    "new bert": (CLASSIFY, LABELLED, {}),
    "new mbart": (TRANSLATE, PAIRS, {}),
    "new llava": (VISION, CHATS, {}),
}
OTHERS = [*(f"{name} with added tokens" for name in BASES), "llava"]


def with_older(*words):
    env = os.environ | {"PYTHONPATH": os.path.abspath(OLDER)}
    run([sys.executable, ROOT / "tests" / "transformers_4.py", *words], env=env)


def export_changed(base, folder, *, adds_tokens):
    """Return how the model behaved in memory."""
    model = BASES[base.name].from_pretrained(base, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(base)
    if adds_tokens:
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.add_tokens(["zo"])
        tokenizer.add_special_tokens({"pad_token": "<pad2>", "extra_special_tokens": ["<tool>"]}, False)
        processor.chat_template = "{{ messages[0]['content'] }}<tool>"
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        if processor is not tokenizer:
            processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    export_model(folder, model, processor)
    return transformers_4.behaviour(model, processor)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Return the bases' folder, the runs' folder, what is expected of each export, and what 4.57.6 made of it."""
    bases, runs = tmp_path_factory.mktemp("bases"), tmp_path_factory.mktemp("runs")
    with_older("save", bases)
    expected = {}
    for name, (script, rows, flags) in RUNS.items():
        flags = flags | ({"model_name_or_path": bases / name} if name in BASES else {"scratch_width": 16})
        flags |= {"data_path": write_jsonl(runs / f"{name}.jsonl", rows), "eval_fraction": 0, "max_steps": 2}
        train(script, flags | {"learning_rate": 1e-2, "mixed_precision": "no", "output_dir": runs / name})
        expected[name] = transformers_4.read(runs / name / "model")
    for name in OTHERS:
        expected[name] = export_changed(bases / name.split()[0], runs / name, adds_tokens="added" in name)

    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    recent = save_tiny(tmp_path_factory.mktemp("recent") / "llama", "llama", rope_parameters=rope)
    expected["base saved by 5"] = export_changed(recent, runs / "base saved by 5", adds_tokens=True)

    new = tiny_seq2seq("t5", tie_word_embeddings=False), t5_tokenizer()
    export_model(runs / "new t5", *new)
    expected["new t5"] = transformers_4.behaviour(*new)

    with_older("read", runs / "read.pt", *(runs / name / "model" for name in expected))
    found = torch.load(runs / "read.pt")
    return bases, runs, expected, {name: found[str(runs / name / "model")] for name in expected}


def assert_behaves_alike(found, expected):
    assert found | {"logits": None} == expected | {"logits": None}
    torch.testing.assert_close(found["logits"], expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [*RUNS, *OTHERS, "base saved by 5", "new t5"])
def test_both_read_the_same_tokens_and_logits(name, exports):
    _, runs, expected, found = exports
    assert_behaves_alike(found[name], expected[name])
    assert_behaves_alike(transformers_4.read(runs / name / "model"), expected[name])
    if "added" in name:
        assert "zo" in found[name]["text"] and "tool" not in found[name]["text"]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("llama", set()),
        ("t5", {"dtype"}),
        ("bert", {"dtype", "architectures", "id2label", "label2id", "problem_type"}),
        ("qwen with added tokens", {"dtype", "vocab_size"}),
    ],
)
def test_only_what_the_run_changed_differs_from_the_base(name, changed, exports):
    base, export = exports[0] / name.split()[0], exports[1] / name / "model"
    before, after = (json.loads((folder / "config.json").read_bytes()) for folder in (base, export))
    assert {key for key in {*before, *after} if before.get(key, 0) != after.get(key, 0)} == changed
    names = {file.name for file in base.iterdir()} - {"config.json", "generation_config.json", "model.safetensors"}
    for file in {"vocab.json", "merges.txt"} if "added" in name else names:
        assert (export / file).read_bytes() == (base / file).read_bytes(), file


def test_an_adapter_has_the_same_tokenizer_and_a_checkpoint_the_bases_config(exports, tmp_path):
    bases, runs, expected, _ = exports
    tokenizer = transformers.AutoTokenizer.from_pretrained(runs / "qwen" / "adapter")
    assert tokenizer(transformers_4.TEXT)["input_ids"] == expected["qwen"]["tokens"]
    assert (runs / "qwen/adapter/merges.txt").exists() and tokenizer.chat_template == expected["qwen"]["template"]
    saved = rl.save_checkpoint(tmp_path, 1, transformers.AutoModelForCausalLM.from_pretrained(bases / "llama"))
    assert json.loads((saved / "config.json").read_bytes()) == json.loads((bases / "llama/config.json").read_bytes())
