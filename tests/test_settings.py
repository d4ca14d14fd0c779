import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

import pytest
import yaml
from torch.distributed.run import get_args_parser

from rawloop import UsageError, run
from rawloop.recipes import causal_lm
from rawloop.recipes.mbart_translate import Args
from rawloop.run.datasets import datasets_of
from rawloop.run.sections import parse_sections
from rawloop.run.settings import ALIASES, parse_settings


def parse(line, tmp_path=None, config=None):
    argv = line.split()
    if config is not None:
        (tmp_path / "c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        argv.append(str(tmp_path / "c.yaml"))
    return parse_settings(Args, argv)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--fsdp", {"fsdp": True}),
        ("--fsdp False --do_eval=false", {"fsdp": False, "do_eval": False}),
        ("--max-steps 1e3 --learning_rate=3e-4", {"max_steps": 1000, "learning_rate": 3e-4}),
        ("--run_name 007 --tag b", {"run_name": "007-b"}),
        ("--run_name notes.yaml", {"run_name": "notes.yaml"}),
        ("--bf16 --fp16 false", {"mixed_precision": "bf16"}),
        ("--fp16 true --local-rank=1", {"mixed_precision": "fp16", "ddp_timeout": 1800}),
        ("--warmup 0.1", {"warmup_ratio": 0.1, "warmup_steps": None}),
        ("--warmup 1", {"warmup_ratio": None, "warmup_steps": 1}),
        ("--train_file a --validation_file b", {"data_path": "a", "eval_data_path": "b"}),
        ("--data_max_length 9 --evaluation_strategy no", {"max_length": 9, "eval_strategy": "no"}),
        ("--report_to none", {"report_to": ()}),
        ("--seed 1 --seed 2", {"seed": 2}),
    ],
)
def test_flags_are_converted_by_declared_type(line, expected):
    args = parse(line)
    assert {name: getattr(args, name) for name in expected} == expected


def test_a_list_takes_spaces_commas_or_yaml(tmp_path):
    pytest.importorskip("wandb")
    forms = [parse("--report_to wandb tensorboard"), parse("--report_to=wandb,tensorboard")]
    forms.append(parse("", tmp_path, "report_to:\n  - wandb\n  - tensorboard"))
    assert {args.report_to for args in forms} == {("wandb", "tensorboard")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_yaml_values_keep_their_declared_type_in_any_unicode_encoding(encoding, tmp_path):
    lines = ["data_path: 数据.csv", "learning_rate: 1e-4", "tgt_lang: no", "run_name: 010", "Save-Strategy: no"]
    text = "\r\n".join([*lines, "revision:"])
    args = parse("--fsdp", tmp_path, text.encode(encoding))
    assert (args.data_path, args.learning_rate, args.tgt_lang, args.run_name) == ("数据.csv", 1e-4, "no", "010")
    assert (args.save_strategy, args.revision, args.fsdp) == ("no", None, True)


def test_flags_win_over_the_file_even_under_a_rival_name(tmp_path):
    config = "num_train_epochs: 5\nwarmup_ratio: 0.1\nseed: 1\neval_steps: 7\nlogging_steps: 3"
    args = parse("--max_steps 9 --warmup_steps 2 --seed 4 --eval_strategy epoch", tmp_path, config)
    assert (args.max_steps, args.num_train_epochs, args.warmup_steps, args.warmup_ratio) == (9, None, 2, None)
    assert (args.seed, args.logging_steps) == (4, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_steps 2.5", "--max_steps must be a whole number"),
        ("--max_steps -1", "must be at least 1"),
        ("--learning_rate nan", "must be a number"),
        ("--learning_rate", "needs a value"),
        ("--fsdp maybe", "true or false"),
        ("--optim adam", "Did you mean adamw"),
        ("pairs.csv", "Unexpected argument"),
        ("--config mbart5", "Did you mean mbart50"),
        ("--bf16 --fp16", "both set mixed_precision"),
        ("--max_steps 5 --num_train_epochs 1", "contradict"),
        ("--warmup_steps 5 --lr_scheduler_type constant", "constant_with_warmup"),
        ("--optim sgd --adam_beta1 0.8", "--adam_beta1 has no effect"),
        ("--save_strategy epoch --save_steps 5", "--save_steps has no effect"),
        ("--data_path a --eval_data_path b --eval_fraction 0.1", "--eval_fraction has no effect"),
        ("--data_path a --target_path b --source_column 0", "--source_column has no effect"),
        ("--tgt_lang de_DE", "zh-en sample"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("seed: 1\nlerning_rate: 1", r"line 2: lerning_rate is not a setting.*Did you mean learning_rate"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("# nothing else", "holds no settings"),
        ("seed:", "seed needs one value"),
        ("seed:1", "space after the colon"),
        ("seed:\n  value: 1", "not a section"),
        ("seed: 1\n\tfsdp: true", "line 2: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "seed needs one value"),
        ("seed: " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_yaml_line_is_named(config, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        parse("", tmp_path, config)


def test_help_lists_every_flag_and_torchrun_passes_each_one_on(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse("--help")
    names, text = [field.name for field in dataclasses.fields(Args)], capsys.readouterr().out
    assert all(f"--{name} " in text for name in names)
    for name in [*names, *ALIASES, "config"]:
        assert get_args_parser().parse_args(["x.py", f"--{name}", "1"]).training_script_args == [f"--{name}", "1"]


def test_help_opens_with_a_dozen_flags_and_lists_every_flag_once(capsys):
    with pytest.raises(SystemExit):
        parse_settings(causal_lm.Args, ["--help"])
    groups = [re.findall(r"^  --(\w+)", part, re.M) for part in capsys.readouterr().out.split("\n\n")]
    first, *others = filter(None, groups)
    assert first[:2] == ["model_name_or_path", "data_path"] and len(first) == 12 and max(map(len, others)) < 20
    assert sorted(name for group in groups for name in group) == sorted(["config", *vars(causal_lm.Args())])


def datasets_in(config, tmp_path, *, as_flag=False):
    (tmp_path / "c.yaml").write_text(f"datasets: {config}")
    args = parse_settings(causal_lm.Args, [f"--datasets={config}" if as_flag else str(tmp_path / "c.yaml")])
    (tmp_path / "run.yaml").write_text(
        yaml.safe_dump(json.loads(json.dumps(dataclasses.asdict(args))), sort_keys=False)
    )
    assert parse_settings(causal_lm.Args, [str(tmp_path / "run.yaml")]).datasets == args.datasets
    found = datasets_of(args, ["label_names", "text_format", "apply_chat_template"], sample=list)
    return {name: dataset.flags for name, dataset in found.items()}


@pytest.mark.parametrize("as_flag", [False, True])
def test_datasets_have_their_names_and_values_as_typed(as_flag, tmp_path):
    config = """
  2024-01-01: {data_path: 1.10, weight: 010, label_names: [no, true, 007], text_format: "{label}"}
  no: &shared {data_path: 2024-01-02, Weight: 10, apply-chat-template: no}
  off: {<<: *shared, Weight: 2e1}
  1.50: {data_path: 1:30, weight: 0.50}"""
    found = datasets_in(config, tmp_path, as_flag=as_flag)
    assert [(name, flags.data_path, flags.weight) for name, flags in found.items()] == [
        ("2024-01-01", "1.10", 10),
        ("no", "2024-01-02", 10),
        ("off", "2024-01-02", 20),
        ("1.50", "1:30", 0.5),
    ]
    assert found["2024-01-01"].label_names == ("no", "true", "007") and found["off"].apply_chat_template is False


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("\n  chats: {data_path: a}\n  chats: {data_path: b}", "line 3: chats is set twice"),
        ("{1: {data_path: a}, '1': {data_path: b}}", "1 is set twice"),
        ("\n  chats:\n    data_path: a\n    data_path: b", "line 4: data_path is set twice"),
        ("{chats: {data_path: a, data-path: b}}", "datasets.chats: data_path is set twice"),
        ("{chats: {<<: 3}}", "<< takes a section"),
        ("&loop {chats: *loop}", "nested too deeply"),
        ("{chats: {data_path: !!python/name:os.getcwd a}}", "not a plain value"),
    ],
)
@pytest.mark.parametrize("as_flag", [False, True])
def test_a_mistake_below_the_top_is_named(config, message, as_flag, tmp_path):
    with pytest.raises(UsageError, match=message.rpartition(": ")[2] if as_flag else message):
        datasets_in(config, tmp_path, as_flag=as_flag)


@dataclasses.dataclass
class Own:
    own_model: dict[str, Any] | None = None
    datasets: dict[str, dict[str, Any]] | None = None
    seed: int = 0


def test_arguments_for_the_users_code_are_what_they_look_like(tmp_path):
    text = "{no: 010, off: no, day: 2024-01-01, at: 1:30, rates: [1e-4, '1e-4', 0.10], names: {0: a, 01: ~}}"
    expected = {"no": 10, "off": False, "day": "2024-01-01", "at": "1:30", "rates": [1e-4, "1e-4", 0.1]}
    assert parse_settings(Own, ["--own_model", text]).own_model == expected | {"names": {0: "a", "01": None}}
    with pytest.raises(UsageError, match="--own_model: b is set twice"):
        parse_settings(Own, ["--own_model", "{a: [{b: 1, b: 2}]}"])


def test_a_setting_may_stand_in_only_one_section_of_a_file(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nrun:\n  seed: 2")
    with pytest.raises(UsageError, match="line 3: seed is set twice"):
        parse_sections(Own, Own, [], [str(tmp_path / "c.yaml")])


def test_a_field_of_ones_own_is_never_taken_for_an_alias():
    @dataclass
    class Mine:
        bf16: bool = False
        fp16: str = ""
        warmup: float = 0.0
        local_rank: int = 0

    argv = ["--bf16", "--fp16", "half", "--warmup", "0.5", "--local_rank", "3"]
    assert run.parse_settings(Mine, argv) == Mine(True, "half", 0.5, 3)
