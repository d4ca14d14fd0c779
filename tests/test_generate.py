import json
from functools import partial

import pytest
import torch
import transformers
from launch import CAUSAL_LM, CLASSIFY, DIRECTOR, GENERATE, TAG_TOKENS, TRANSLATE, read_jsonl, refused, train
from tiny import byte_tokenizer, save_tiny, save_tiny_mbart, tiny_config, write_jsonl

from rawloop.checkpoint.manifest import seal
from rawloop.models.loading import load_named
from rawloop.recipes import generate as recipe
from rawloop.samples import reviews
from rawloop.text import continue_prompts
from rawloop.text.steering import dexperts_decoding, director_decoding

PROMPTS = [[5, 6, 7, 8], [9]]


def random_model(seed):
    config = tiny_config("gpt2", initializer_range=0.5)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id = None
    return model


def decode_slowly(scores_after, prompt):
    """Greedy, one prompt at a time, with no cache and no padding."""
    tokens = torch.tensor([prompt])
    for _ in range(8):
        tokens = torch.cat([tokens, scores_after(tokens).argmax()[None, None]], dim=1)
    return tokens[0, len(prompt) :].tolist()


@torch.no_grad()
@pytest.mark.parametrize("anti_expert", [None, "mamba"])  # whose cache gets a padded batch wrong
def test_dexperts_follows_its_formula_among_the_base_models_candidates(anti_expert):
    models = [random_model(seed) for seed in range(3)]
    if anti_expert:
        models[2] = transformers.AutoModelForCausalLM.from_config(tiny_config(anti_expert)).eval()

    def scores_after(tokens):
        base, expert, anti = (model(tokens).logits[0, -1] for model in models)
        return (base + 1.5 * (expert - anti)).masked_fill(base < base.topk(5).values[-1], -torch.inf)

    with dexperts_decoding(*models, alpha=1.5, top_k=5, top_p=1.0) as processors:
        steered = continue_prompts(models[0], PROMPTS, max_new_tokens=8, logits_processor=processors)
        apart = [
            continue_prompts(models[0], [one], max_new_tokens=8, logits_processor=processors)[0] for one in PROMPTS
        ]
    assert steered == apart == [decode_slowly(scores_after, prompt) for prompt in PROMPTS]
    assert steered != continue_prompts(models[0], PROMPTS, max_new_tokens=8)


@pytest.mark.parametrize("toward", [0, 1])
@torch.no_grad()
def test_director_follows_its_formula(toward):
    model, head = random_model(0), torch.nn.Linear(32, 50)

    def scores_after(tokens):
        output = model(tokens, output_hidden_states=True)
        chance = head(output.hidden_states[-1][0, -1]).sigmoid()
        return output.logits[0, -1].softmax(-1) * (chance if toward else 1 - chance) ** 5

    with director_decoding(model, head, toward=toward, gamma=5) as processors:
        steered = continue_prompts(model, PROMPTS, max_new_tokens=8, logits_processor=processors)
    assert steered == [decode_slowly(scores_after, prompt) for prompt in PROMPTS]
    assert steered != continue_prompts(model, PROMPTS, max_new_tokens=8)


def generate(**flags):
    return [json.loads(line) for line in train(GENERATE, flags).splitlines()]


def fit(script, folder, rows=None, **flags):
    quick = {"max_steps": 150, "per_device_train_batch_size": 16, "learning_rate": 5e-3, "do_eval": False}
    if "model_name_or_path" not in flags:
        quick |= {"scratch_width": 64, "scratch_layers": 1}
    if script == CLASSIFY:  # at the higher rate, one seed in six is still at chance in the end
        quick |= {"max_steps": 250, "learning_rate": 2e-3}
    data = {"data_path": rows and write_jsonl(folder.with_suffix(".jsonl"), rows), "output_dir": folder}
    train(script, quick | data | flags)
    return folder / "model"


def shares(texts):
    """The share of texts that hold a negative opinion, and a positive one."""
    return [
        sum(any(word in text for word in words) for text in texts) / len(texts) for words in reviews.OPINIONS.values()
    ]


def sampled(model, **flags):
    options = {"prompt": ["The soup was", "We found the"], "do_sample": True, "num_samples": 30, "max_new_tokens": 8}
    return shares([row["text"] for row in generate(model_name_or_path=model, **options, **flags)])


def test_a_control_code_steers(tmp_path):
    model = fit(
        CAUSAL_LM, tmp_path / "ctrl", reviews.labelled_texts(), text_format=r"topic: {label}\n{text}", max_steps=300
    )
    assert sampled(model, control_code="negative")[0] > 0.8
    assert sampled(model, control_code="positive")[1] > 0.8


def test_dexperts_steers(gpt2_folder, tmp_path):
    rows = reviews.numbered_texts()
    base = fit(CAUSAL_LM, tmp_path / "base", rows, layout="text")
    tune = {"model_name_or_path": base, "layout": "text", "max_steps": 30}
    bad, good = (fit(CAUSAL_LM, tmp_path / f"class{n}", rows, row_filter=f"label == {n}", **tune) for n in (0, 1))
    assert all(0.25 < share < 0.75 for share in sampled(base))
    assert sampled(base, expert_path=bad, anti_expert_path=good, top_p=0.95)[0] > 0.8
    assert sampled(base, expert_path=good, anti_expert_path=bad, top_p=0.95)[1] > 0.8
    flags = {"model_name_or_path": base, "prompt": "a", "expert_path": gpt2_folder, "anti_expert_path": bad}
    assert "--expert_path: its vocabulary" in refused(GENERATE, flags)


@pytest.mark.slow
def test_with_no_arguments_director_learns_to_steer(tmp_path):
    train(DIRECTOR, {}, cwd=tmp_path)
    (model,) = tmp_path.glob("runs/*/model")
    assert all(0.25 < share < 0.75 for share in sampled(model))
    assert sampled(model, director_class=0)[0] > 0.8
    assert sampled(model, director_class=1)[1] > 0.8

    judge = fit(CLASSIFY, tmp_path / "judge")
    flags = {"do_train": False, "output_dir": model.parent, "director_eval_classifier": judge, "num_samples": 10}
    train(DIRECTOR, flags)
    rows = read_jsonl(next(model.parent.glob("eval-*/samples.jsonl")))
    means = [sum(row["class_1_probability"] for row in rows if row["toward"] == toward) / 10 for toward in (0, 1)]
    assert means[0] < 0.3 and means[1] > 0.7


def test_classification_and_tagging_exports(tmp_path):
    texts = ["The book was dull.", "We found the view really good today."]
    labels = generate(model_name_or_path=fit(CLASSIFY, tmp_path / "classify"), prompt=texts)
    assert [row["label"] for row in labels] == ["negative", "positive"]
    spans = generate(model_name_or_path=fit(TAG_TOKENS, tmp_path / "tag"), prompt=texts)
    assert [row["spans"] for row in spans] == [[[13, 17, "SPAN", "dull"]], [[18, 29, "SPAN", "really good"]]]


def test_a_translation_export_gives_the_runs_own_predictions(translate_flags, tmp_path):
    data = translate_flags["data_path"]
    train(TRANSLATE, translate_flags | {"eval_data_path": data, "max_length": 48, "output_dir": tmp_path / "run"})
    flags = {"model_name_or_path": tmp_path / "run/model", "data_path": data, "text_column": "zh"}
    train(GENERATE, flags | {"output_path": tmp_path / "out.jsonl"})
    expected = [
        {"input": row["source"], "text": row["prediction"]} for row in read_jsonl(tmp_path / "run/predictions.jsonl")
    ]
    assert read_jsonl(tmp_path / "out.jsonl") == expected
    assert "will not be overwritten" in refused(GENERATE, flags | {"output_path": tmp_path / "out.jsonl"})
    assert "--chat has no effect" in refused(GENERATE, flags | {"chat": True})


def test_plain_and_chat_continuations_equal_stock_generate(gpt2_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder)
    tokenizer.chat_template = "<s>ko {{ messages[0].content }} ku"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)

    def stock(text):
        inputs = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    (tmp_path / "inputs.txt").write_text("ba, be bi\nbo\n")
    flags = {"model_name_or_path": tmp_path, "max_new_tokens": 5}
    assert [row["text"] for row in generate(**flags, data_path=tmp_path / "inputs.txt")] == [
        stock("ba, be bi"),
        stock("bo"),
    ]
    assert generate(**flags, prompt="ba, be", chat=True) == [{"input": "ba, be", "text": stock("ko ba, be ku")}]
    assert "director_head.safetensors" in refused(GENERATE, flags | {"prompt": "ba", "director_class": 1})
    assert "--temperature has no effect" in refused(GENERATE, flags | {"prompt": "ba", "temperature": 0.5})


def test_draws_do_not_depend_on_the_batch_size_and_only_beams_call_stock_generate(gpt2_folder, monkeypatch, capsys):
    monkeypatch.setattr(recipe, "ddp_setup", lambda: (0, 1, torch.device("cpu")))  # this process joins no group
    stock, calls = transformers.GenerationMixin.generate, []
    monkeypatch.setattr(
        transformers.GenerationMixin, "generate", lambda *given, **more: calls.append(more) or stock(*given, **more)
    )

    def texts(**flags):
        recipe.main(recipe.Args(str(gpt2_folder), prompt=("ba be bi", "da"), max_new_tokens=6, **flags))
        return [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]

    drawn = texts(do_sample=True, num_samples=3)
    assert len(set(drawn)) == 6 and drawn == texts(do_sample=True, num_samples=3, batch_size=4)
    assert drawn != texts(do_sample=True, num_samples=3, seed=1)
    assert texts(do_sample=True, top_k=1) == texts() != texts(repetition_penalty=9.0) and not calls
    assert len(texts(num_beams=2)) == 2 and {options["num_beams"] for options in calls} == {2}


def test_a_rule_of_the_generation_config_that_the_sampler_lacks_is_still_followed(tmp_path):
    folder = save_tiny(tmp_path, "gpt2")
    config = transformers.GenerationConfig.from_pretrained(folder)
    allowed = byte_tokenizer()(" ba")["input_ids"][-1]
    config.suppress_tokens = [token for token in range(len(byte_tokenizer())) if token != allowed]
    config.save_pretrained(folder)
    assert generate(model_name_or_path=folder, prompt="do", max_new_tokens=3)[0]["text"] == " ba ba ba"


def test_a_model_without_a_head_is_refused(tmp_path):
    folder = save_tiny(tmp_path, "bert", transformers.AutoModel)
    assert "BertModel has no head" in refused(GENERATE, {"model_name_or_path": folder, "prompt": "do"})


def test_a_loaded_model_fetches_no_kernels(gpt2_folder):
    assert not load_named(transformers.AutoModelForCausalLM, str(gpt2_folder), "expert_path").train().use_kernels


BART = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "init_std": 0.5}


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        (
            "bart",
            BART | {"forced_eos_token_id": None, "tie_word_embeddings": False},
            {},
        ),  # it counts the padding among its positions
        ("llama", {}, {"repetition_penalty": 50.0}),
        ("gpt2", {}, {"no_repeat_ngram_size": 2}),
        ("gpt2", {}, {"num_beams": 2, "num_return_sequences": 2}),
        ("gpt2", {"max_position_embeddings": 26}, {}),  # the longest prompt has less room than the others
    ],
    ids=str,
)
def test_a_continuation_does_not_depend_on_the_other_prompts(family, shape, options):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, 12, **shape)).eval()
    model.generation_config.eos_token_id = None
    prompts, expected = [[5, 6, 7] * 7, [9], [4, 8, 3], [7]], []
    for prompt in prompts:
        room = min(8, model.config.max_position_embeddings - len(prompt))
        expected += model.generate(torch.tensor([prompt]), max_new_tokens=room, **options)[:, len(prompt) :].tolist()
    assert continue_prompts(model, prompts, max_new_tokens=8, **options) == expected


def test_generate_gives_a_bart_decoder_the_same_lines_with_any_batch_size(tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, "bart", **BART)
    monkeypatch.setattr(recipe, "ddp_setup", lambda: (0, 1, torch.device("cpu")))  # this process joins no group
    outputs = []
    for size in (1, 2):
        recipe.main(recipe.Args(str(tmp_path), prompt=("ba be bi bo bu", "da"), max_new_tokens=5, batch_size=size))
        outputs.append([*map(json.loads, capsys.readouterr().out.splitlines())])
    assert outputs[0] == outputs[1] and len(outputs[0]) == 2


def stops_read(folder, **flags):
    """Run generate.py on a text that holds `</s>`, and return how often the model reads that token."""
    read = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs and inputs[0].shape[-1] > 2:
            read.append(inputs[0][0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note), pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "ddp_setup", lambda: (0, 1, torch.device("cpu")))  # this process joins no group
        recipe.main(recipe.Args(str(folder), prompt=("ba </s> be",), **flags))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return next(row for row in read if "ba" in tokenizer.decode(row)).count(tokenizer.eos_token_id)  # others are probes


def test_a_special_tokens_string_in_a_prompt_is_read_as_in_training(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "<s>ko {{ messages[0].content }}</s> ku"
    tokenizer.save_pretrained(save_tiny(tmp_path, "llama"))
    count = partial(stops_read, tmp_path, max_new_tokens=1)
    assert (count(), count(control_strings="text")) == (1, 0)
    assert (count(chat=True), count(chat=True, control_strings="tokens")) == (1, 2)
    assert count(control_code="ko", control_format="{label}</s>{text}") == 1
    seal(tmp_path, {"settings": {"control_strings": "tokens"}})
    assert count(chat=True) == 2


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "translation"])
def test_a_special_tokens_string_in_any_other_input_stays_text(task, tmp_path):
    if task == "translation":
        count = partial(stops_read, save_tiny_mbart(tmp_path), max_new_tokens=1)
    else:
        count = partial(stops_read, save_tiny(tmp_path, "bert", getattr(transformers, f"AutoModelFor{task}")))
    # The tokenizer itself ends each text with one.
    assert (count(), count(source_prefix="</s> "), count(control_strings="tokens")) == (1, 2, 2)
