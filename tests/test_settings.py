import dataclasses
import re

import pytest
from torch.distributed.run import get_args_parser

from rawloop import UsageError
from rawloop.recipes.mbart_translate import Args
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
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
    from rawloop.recipes.causal_lm import Args as CausalArgs

    with pytest.raises(SystemExit):
        parse_settings(CausalArgs, ["--help"])
    groups = [re.findall(r"^  --(\w+)", part, re.M) for part in capsys.readouterr().out.split("\n\n")]
    first, *others = filter(None, groups)
    assert first[:2] == ["model_name_or_path", "data_path"] and len(first) == 12 and max(map(len, others)) < 20
    assert sorted(name for group in groups for name in group) == sorted(["config", *vars(CausalArgs())])
