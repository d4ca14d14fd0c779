"""An export's type, its shards, its card, and what becomes of it when it is written again."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from chat_cases import FAULTS
from huggingface_hub import ModelCard
from launch import CAUSAL_LM, ROOT, logged, refused, train, weights
from safetensors.torch import load_file
from tiny import byte_tokenizer, save_model, save_tiny, tiny_config, tiny_seq2seq, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.checkpoint.manifest import is_untouched
from rawloop.export.card import card_text, metrics_text
from rawloop.models.loading import load_named
from rawloop.models.scratch import train_tokenizer

pytestmark = pytest.mark.xdist_group("export")
ROW = "ba be bi bo bu da"


def tensors(folder):
    return {name: tensor for file in folder.glob("*model*.safetensors") for name, tensor in load_file(file).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def blocks(card):
    return [yaml.safe_load(block) for block in re.findall(r"^```yaml\n(.*?)^```$", card, re.S | re.M)]


def plan_for(folder, dtype=None, shard_bytes=10**9):
    return run.Plan(folder, None, 0, 1, 0, 1, None, None, {}, export={"dtype": dtype, "shard_bytes": shard_bytes})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    base = save_tiny(folder / "my base", "llama", dropout=0.0)
    transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    data = write_jsonl(folder / "rows.jsonl", [{"text": ROW}] * 4)
    flags = {"model_name_or_path": base, "data_path": data, "eval_data_path": data, "max_steps": 2, "num_samples": 0}
    flags |= {"mixed_precision": "no", "learning_rate": 1e-2, "eval_strategy": "no", "output_dir": folder / "run"}
    train(CAUSAL_LM, flags)
    return flags


@pytest.fixture
def finished(trained, tmp_path):
    """The flags of a finished run that the test may change."""
    return trained | {"output_dir": shutil.copytree(trained["output_dir"], tmp_path / "run")}


def test_a_finished_run_is_only_exported_again_and_its_shards_are_read_everywhere(finished, tmp_path):
    folder = finished["output_dir"]
    export, whole = folder / "model", tensors(folder / "model")
    record = {name: (folder / name).read_bytes() for name in ("results.json", "metrics.jsonl", "predictions.jsonl")}
    card = (export / "README.md").read_bytes()
    assert {tensor.dtype for tensor in whole.values()} == {torch.float32}

    flags = finished | {"export_dtype": "bf16", "max_shard_size": "10KB"}
    assert "only exported again" in train(CAUSAL_LM, flags | {"fsdp": True}, ranks=2)
    torch.testing.assert_close(tensors(export), {name: t.bfloat16() for name, t in whole.items()}, rtol=0, atol=0)
    assert record == {name: (folder / name).read_bytes() for name in record}
    assert (export / "README.md").read_bytes() == card and not [*folder.glob("set-aside*")]

    index = json.loads((export / "model.safetensors.index.json").read_bytes())
    shards = {file.name: load_file(file) for file in export.glob("*.safetensors")}
    assert sorted(shards) == [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(2 * tensor.numel() for tensor in whole.values())
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= 10_000 for shard in shards.values())
    assert 2 < len(shards) < 8 and transformers.AutoModelForCausalLM.from_pretrained(export).dtype == torch.bfloat16

    assert "This run is finished: 2 steps" in train(CAUSAL_LM, flags)
    train(CAUSAL_LM, flags | {"do_train": False})
    train(CAUSAL_LM, flags | {"do_train": False, "model_name_or_path": export, "output_dir": tmp_path / "next"})
    ((_, own),), ((_, named),) = (logged(one, "eval_loss") for one in (*folder.glob("eval-*"), tmp_path / "next"))
    assert own == pytest.approx(named, rel=1e-6) and own == pytest.approx(logged(folder, "eval_loss")[0][1], rel=0.02)

    train(CAUSAL_LM, finished)  # nothing was lost to the rounding
    torch.testing.assert_close(load_file(export / "model.safetensors"), whole, rtol=0, atol=0)


def test_without_a_last_checkpoint_the_only_copy_is_not_rounded_or_trained_again(finished):
    shutil.rmtree(finished["output_dir"] / "checkpoint-2")
    before = contents(finished["output_dir"] / "model")
    assert "no checkpoint to export again" in refused(CAUSAL_LM, finished | {"export_dtype": "bf16"})
    assert contents(finished["output_dir"] / "model") == before


def test_an_overflow_is_an_error_on_every_rank_and_leaves_the_earlier_export(finished, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base := finished["model_name_or_path"])
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 2**16
    model.save_pretrained(shutil.copytree(base, tmp_path / "large"))
    flags = finished | {"model_name_or_path": tmp_path / "large", "output_dir": tmp_path / "other", "lora_r": 2}
    train(CAUSAL_LM, flags | {"export_dtype": "bf16"})
    before = contents(tmp_path / "other/model")
    message = refused(CAUSAL_LM, flags | {"export_dtype": "fp16", "fsdp": True, "max_shard_size": "10KB"}, ranks=2)
    assert "model.layers.1.mlp.up_proj.weight holds 65536, which overflows float16" in message
    assert contents(tmp_path / "other/model") == before and not [*(tmp_path / "other").glob(".*partial")]

    adapter = ModelCard.load(tmp_path / "other/adapter/README.md")
    assert adapter.data.library_name == "peft" and blocks(adapter.text) == blocks(before["README.md"].decode())
    assert {tensor.dtype for tensor in tensors(tmp_path / "other/adapter").values()} == {torch.float32}


@pytest.mark.parametrize(("family", "dtype"), [("t5", torch.float16), ("t5", torch.bfloat16), ("mixtral", torch.half)])
def test_the_tensors_are_those_that_transformers_saves_in_that_type(family, dtype, tmp_path):
    if family == "t5":
        model = tiny_seq2seq("t5")
    else:
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, num_local_experts=2))
    model.save_pretrained(tmp_path / "wide")
    type(model).from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(tmp_path / "narrow")
    run.export_model(plan_for(tmp_path, "fp16" if dtype == torch.float16 else "bf16", 9000), model)
    torch.testing.assert_close(tensors(tmp_path / "model"), tensors(tmp_path / "narrow"), rtol=0, atol=0)
    assert rl.load_checkpoint(tmp_path / "model", type(model)(model.config)) == 1


@pytest.mark.parametrize("size", ["5", "0GB", "-1GB", "big", "1e3MB"])
def test_a_size_that_is_none_is_refused(size):
    with pytest.raises(rl.UsageError, match="--max_shard_size must be a size such as 5GB"):
        run.parse_settings(run.TrainingFlags, [f"--max_shard_size={size}"])


def test_the_card_gives_the_run_and_no_row_or_path_and_may_be_edited(finished, trained):
    folder = finished["output_dir"]
    card = ModelCard.load(folder / "model/README.md")
    settings, metrics = blocks(card.text)
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["rawloop"],
    }
    assert settings.items() >= {"recipe": "causal_lm.py", "optim": "adamw", "learning_rate": 0.01}.items()
    assert metrics | {"step": 2} == pytest.approx(json.loads((folder / "results.json").read_bytes()), rel=1e-5)
    assert not re.search("ba be|my base", card.content) and trained["data_path"].parent.name not in card.content
    assert is_untouched(folder / "model")

    (folder / "model/README.md").write_text("My own words")
    assert "This run is finished: 2 steps" in train(CAUSAL_LM, finished)
    train(CAUSAL_LM, finished | {"export_dtype": "bf16"})
    assert (folder / "set-aside-1-model/README.md").read_text() == "My own words"


def test_the_card_holds_only_listed_numbers_and_choices():
    settings = {"url": "https://bob:hush@host", "apikey": "hush", "header": "Bearer hush", "rows": "hush/a.csv"}
    settings |= {"pin": 4711, "optim": "hush", "beta": "hush", "loss_type": {"hush": 1}, "text_format": "hush"}
    settings |= {"learning_rate": 5e-5, "mixed_precision": "no", "lora_r": 0, "lora_alpha": 32.0}
    text = card_text(torch.nn.Linear(1, 1), "org/base", "abc", settings, adapter=True)
    text += metrics_text({"eval_hush/loss": 1.5, "eval_loss": 0.5})
    card, (shown, metrics) = ModelCard(text), blocks(text)
    assert (card.data.base_model, card.data.base_model_relation) == ("org/base", "adapter")
    assert shown == {"base": "org/base", "revision": "abc", "learning_rate": 5e-5, "mixed_precision": "no"}
    assert metrics == {"eval_loss": 0.5}
    assert "hush" not in card_text(torch.nn.Linear(1, 1), "hush/gone", None, settings, adapter=False)


def test_an_export_holds_no_path_that_was_not_typed_and_still_serves_its_run(tmp_path):
    home = tmp_path / "hush"
    base = save_tiny(home / "models/base", "llama", dropout=0.0)
    paths = {"name_or_path": str(base), "special_tokens_map_file": "C:\\hush\\map.json", "tokenizer_file": "/hush/a"}
    for name, more in (("tokenizer_config.json", paths), ("config.json", {"part": {"_name_or_path": str(base)}})):
        (base / name).write_text(json.dumps(json.loads((base / name).read_bytes()) | more))
    own = '    notes: str = __import__("os").getcwd()\n    apikey: str = "hush"\n    objective:'
    (home / "mine.py").write_text(CAUSAL_LM.read_text().replace("    objective:", own, 1))
    flags = {"data_path": write_jsonl(tmp_path / "rows.jsonl", [{"text": ROW}] * 4), "max_steps": 1, "lora_r": 2}
    flags |= {"mixed_precision": "no", "save_strategy": "no", "do_eval": False}
    first = flags | {"model_name_or_path": "models/base"}
    train(home / "mine.py", first, cwd=home)
    (folder,) = home.glob("runs/*")
    assert "This run is finished" in train(home / "mine.py", first, cwd=home)
    assert "apikey: was" in refused(home / "mine.py", first | {"apikey": "other", "output_dir": folder}, cwd=home)

    # From another working directory, the adapter finds its base and goes on training.
    moved = folder.rename(tmp_path / "first")
    train(CAUSAL_LM, flags | {"model_name_or_path": "first/adapter", "output_dir": "second"}, cwd=tmp_path)
    for one in (moved, tmp_path / "second"):
        assert [file.name for file in one.glob("[am]*/*") if b"hush" in file.read_bytes()] == []
        assert (
            json.loads((one / "adapter/adapter_config.json").read_bytes())["base_model_name_or_path"] == "models/base"
        )
        loaded = load_named(transformers.AutoModelForCausalLM, str(one / "adapter"), "model_name_or_path")
        torch.testing.assert_close(loaded.state_dict(), tensors(one / "model"))


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_export_is_the_runs_own_whatever_became_of_its_base(fate, tmp_path, capsys):
    base = save_tiny(tmp_path / "base", "llama", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    shutil.rmtree(base)
    if fate == "replaced":
        save_tiny(base, "llama", hidden_size=16, rope_theta=5.0)
        train_tokenizer(["other words"], 270, decoder=True).save_pretrained(base)
    run.export_model(tmp_path, model, tokenizer)
    assert ("no longer give this run's tokenizer" in capsys.readouterr().out) == (fate == "replaced")
    assert json.loads((tmp_path / "model/config.json").read_bytes())["rope_theta"] == 77
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(ROW, return_tensors="pt")["input_ids"]
    assert tokens.tolist() == [byte_tokenizer()(ROW)["input_ids"]]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, rtol=0, atol=0)


def test_the_manuals_loop_with_a_plan_and_a_log_learns_and_exports_a_plain_module_in_shards(tmp_path):
    page = (ROOT / "docs/helpers.md").read_text(encoding="utf-8").partition("## The plan and the log")[2]
    (tmp_path / "loop.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    flags = {"max_steps": 200, "learning_rate": 0.01, "max_shard_size": "0.02KB", "output_dir": tmp_path / "run"}
    train(tmp_path / "loop.py", flags)
    assert logged(tmp_path / "run", "absolute_error")[-1][1] < 0.1 < logged(tmp_path / "run", "loss")[0][1]
    assert len([*(tmp_path / "run/model").glob("*.safetensors")]) == 2
    weight = tensors(tmp_path / "run/model")["weight"]
    torch.testing.assert_close(weight, torch.tensor([[1.0, -1, 0, 0, 0, 0, 0]]), rtol=0, atol=0.1)


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_an_export_has_the_names_and_shapes_that_save_pretrained_gives(ranks, fsdp, tmp_path):
    start = save_model(tmp_path / "start", byte_tokenizer(), "mixtral", num_local_experts=2, num_experts_per_tok=2)
    flags = {"model_name_or_path": start, "data_path": FAULTS / "late-field.jsonl", "max_steps": 2, "fsdp": fsdp}
    flags |= {"eval_data_path": flags["data_path"], "mixed_precision": "no", "num_samples": 0, "learning_rate": 1e-2}
    train(CAUSAL_LM, flags | {"output_dir": (run := tmp_path / "run")}, ranks)
    assert weights(run / "model").keys() == weights(Path(start)).keys() != weights(run / "checkpoint-2").keys()
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(model.state_dict(), weights(run / "checkpoint-2"), rtol=0, atol=0)

    train(CAUSAL_LM, flags | {"output_dir": run, "do_train": False}, ranks)
    (again,) = run.glob("eval-*/results.json")
    assert json.loads(again.read_text())["eval_loss"] == json.loads((run / "results.json").read_text())["eval_loss"]
