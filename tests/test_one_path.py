"""Every recipe makes the same tokens of the same conversation, whatever its form and its template."""

import copy
import json
import random

import pytest
import torch
import transformers
from chat_cases import NAMES, TOOL_LIST, tokenizer_for
from tiny import WORDS, tiny_config

import rawloop as rl
from rawloop import UsageError, vision
from rawloop.data.records import Source
from rawloop.recipes import causal_lm, dpo, grpo
from rawloop.text import hidden_states, lm_data, output_head, preferences, prompts, use_row_attention
from rawloop.text.chat.template import ChatTemplate
from rawloop.trees import branch_positions
from rawloop.vision.data import read_chats, tokenize

# One of each family, and by the seed a few of the rest. The `_training` ones only add tags that rawloop does not use.
USUAL = ["qwen3", "qwen2_5", "llama3_2", "gptoss", "glm4moe", "gemma3", "phi3", "deepseek_r1_distill", "smolvlm"]
OTHERS = [name for name in NAMES if name not in USUAL and not name.endswith("_training")]
TEMPLATES = NAMES and USUAL + random.Random(0).sample(OTHERS, 3)
SHAREGPT = {"user": "human", "assistant": "gpt", "tool": "observation"}


def words(draw):
    return " ".join(draw.choices([*WORDS, *WORDS, "好", "</s>"], k=draw.randint(1, 5))) + "."


def ending(draw, *, rich, calls):
    """Replies, with the results and the further questions between them."""
    turns = []
    for number in range(draw.randint(1, 3) if rich else 1):
        thought = {"reasoning_content": words(draw)} if rich and draw.random() < 0.6 else {}
        turns += [{"role": "user", "content": words(draw)}] * bool(number)
        if calls and draw.random() < 0.4:
            call = {"function": {"name": "tide_at", "arguments": {"port": draw.choice(WORDS)}}}
            turns += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": words(draw)},
            ]
        turns.append({"role": "assistant", "content": words(draw), **thought})
    return turns


def generated(draw, template, *, rich):
    """Return a row's other fields, its prompt's turns, and two endings."""
    probe = [{"role": "system", "content": "Zqs"}, {"role": "user", "content": "a"}]
    try:
        has_system = "Zqs" in template.render(probe, ask=True)
    except UsageError:
        has_system = False
    calls = rich and template.writes_calls and "tide_at" in template.render(probe[1:], {"tools": TOOL_LIST}, ask=True)
    beside = {"system": words(draw) if has_system and draw.random() < 0.6 else ""} | (
        {"tools": TOOL_LIST} if calls else {}
    )
    if "enable_thinking" in template.source and draw.random() < 0.3:
        beside["chat_template_kwargs"] = {"enable_thinking": False}
    roles = ["user", "assistant"] * draw.randint(0, 2) + ["user"]
    chosen, rejected = (ending(draw, rich=rich, calls=calls) for _ in range(2))
    rejected[-1]["content"] += " No."
    return beside, [{"role": role, "content": words(draw)} for role in roles], chosen, rejected


def in_form(form, beside, prompt, chosen, rejected):
    """Return the row for dpo.py and grpo.py, and the row for causal_lm.py and vision_language.py."""
    read = [turn | {"weight": 0} for turn in prompt]
    if form == "alpaca":
        texts = [turn["content"] for turn in prompt]
        first, _, rest = texts[-1].partition(" ")
        row = beside | {"instruction": first, "input": rest, "history": [*zip(texts[::2], texts[1::2], strict=False)]}
        good, bad = chosen[0]["content"], rejected[0]["content"]
        return row | {"chosen": good, "rejected": bad}, row | {"output": good}
    if form == "sharegpt":
        prompt, read, chosen, rejected = (
            [{"from": SHAREGPT[turn.pop("role")], "value": turn.pop("content"), **turn} for turn in map(dict, turns)]
            for turns in (prompt, read, chosen, rejected)
        )
        pair = {"conversations": prompt, "chosen": chosen[0], "rejected": rejected[0]}
        return beside | pair, beside | {"conversations": read + chosen}
    if form == "whole":
        pair = {"prompt": prompt, "chosen": prompt + chosen, "rejected": prompt + rejected}
        return beside | pair, beside | {"messages": read + chosen}
    pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return beside | pair, beside | {"prompt": prompt, "completion": chosen}


def targets_of(tokens, trained, positions):
    """Return each trained token with all that it sees."""
    found, path = [], []
    for token, is_trained, position in zip(tokens, trained, positions, strict=True):
        path[position:] = [token]
        found += [tuple(path)] * bool(is_trained)
    return found


def targets_of_row(rows, row):
    tokens = rows["input_ids"][row].tolist()
    return targets_of(tokens, rows["labels"][row] != -100, branch_positions(len(tokens), rows["branches"][row]))


def targets_of_batch(batch, row):
    seen = targets_of(batch.input_ids.tolist(), [True] * len(batch.input_ids), batch.position_ids.tolist())
    mine = batch.target_rows == row
    return [
        (*seen[at], token) for at, token in zip(batch.target_positions[mine], batch.targets[mine].tolist(), strict=True)
    ]


def saved(name, folder):
    tokenizer = copy.deepcopy(tokenizer_for(name))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    tiny_config("llama", len(tokenizer), max_position_embeddings=8192).save_pretrained(folder)
    return tokenizer


def flags_for(folder, name, rows):
    (folder / name).write_text(json.dumps(rows))
    return {"model_name_or_path": str(folder), "data_path": str(folder / name), "eval_fraction": 0, "max_length": 8192}


@pytest.mark.parametrize("name", TEMPLATES)
def test_pairs_prompts_and_rows_without_pictures_agree_with_chats(name, tmp_path):
    tokenizer, draw = saved(name, tmp_path), random.Random(name)
    template = ChatTemplate(tokenizer)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(), tokenizer, 4, chat_template=tokenizer.chat_template
    )
    for form in ("trl", "whole", "sharegpt", "alpaca"):
        cases = [generated(draw, template, rich=form in ("trl", "whole")) for _ in range(4)]
        cases = [case for case in cases if form != "whole" or case[2][0] != case[3][0]]
        cases[0][0]["chat_template_kwargs"] = {"unread": False}  # so that the file is one of chats in every recipe
        pair_rows, chat_rows = zip(*(in_form(form, *case) for case in cases), strict=True)
        chats = lm_data.load_data(causal_lm.Args(**flags_for(tmp_path, "chats.json", chat_rows)))[0]
        flags = flags_for(tmp_path, "pairs.json", pair_rows)
        pairs, asked = (
            preferences.load_data(dpo.Args(**flags))[0],
            prompts.load_data(grpo.Args(**flags), max_new_tokens=1)[0],
        )
        seen = tokenize(
            read_chats(Source("rows", records=json.loads(json.dumps(chat_rows))), vision.DatasetFlags()),
            tmp_path,
            processor,
            8192,
            "auto",
        )
        assert len(chats) == len(pairs) == len(asked) == len(seen) == len(cases)

        for row in range(len(cases)):
            expected = targets_of_row(chats, row)
            assert targets_of_batch(preferences.pack_pairs(pairs, [row]), 0) == expected
            # A processor starts with the tokenizer's BOS if the template does not.
            extra = seen["input_ids"][row][0] != chats["input_ids"][row][0]
            assert [path[int(extra) :] for path in targets_of_row(seen, row)] == expected
            prompt, context = tokenizer.decode(asked["input_ids"][row].tolist()), tokenizer.decode(expected[0][:-1])
            whole = tokenizer.decode(
                max(expected, key=lambda path: (path[: len(expected[0])] == expected[0], len(path)))
            )
            # Some templates write a finished reply without the end of their generation prompt.
            assert prompt.startswith(context) and (
                prompt.rstrip(" ") == context.rstrip(" ") or not whole.startswith(prompt)
            )


@pytest.mark.skipif(not NAMES, reason="needs trl")
@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "phi3"])
def test_a_batch_of_pairs_scores_as_transformers_does_on_separate_rows(name, tmp_path):
    tokenizer, draw = saved(name, tmp_path), random.Random(1)
    cases = [
        ({}, [{"role": "user", "content": "ba"}], *(ending(draw, rich=True, calls=False) for _ in "ab"))
        for _ in range(4)
    ]
    cases = json.loads(json.dumps(cases).replace("</s>", "ko"))
    pairs = preferences.load_data(
        dpo.Args(**flags_for(tmp_path, "a.json", [in_form("trl", *case)[0] for case in cases]))
    )[0]
    chats = [prompt + answer for _, prompt, *answers in cases for answer in answers]
    rows = lm_data.load_data(causal_lm.Args(**flags_for(tmp_path, "b.json", [{"messages": chat} for chat in chats])))[0]

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    expected = []
    with torch.no_grad():
        for paths in (targets_of_row(rows, row) for row in range(len(rows))):
            logits = {}
            for path in reversed(paths):  # one plain forward for each branch
                if path[:-1] not in logits:
                    output = model(torch.tensor([path])).logits[0].log_softmax(-1)
                    logits |= {path[: at + 1]: output[at] for at in range(len(path))}
            expected.append(sum(logits[path[:-1]][path[-1]] for path in paths))
        assert use_row_attention(model)
        batch = preferences.pack_pairs(pairs, range(4))
        ours = rl.sum_by_row(rl.token_logprobs(hidden_states(model, batch), output_head(model), batch.targets), batch)
    torch.testing.assert_close(ours, torch.stack(expected), rtol=1e-5, atol=1e-3)

    batch = preferences.pack_pairs(pairs, range(4), one_target=True)
    for row, chat in enumerate(chats):  # a score is read at the end of the text that transformers renders
        ((*tokens, _),) = targets_of_batch(batch, row)
        assert tokens == tokenizer.apply_chat_template(chat)["input_ids"]
