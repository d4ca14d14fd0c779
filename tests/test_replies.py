"""Replies under every template that TRL ships: their calls, and the context of the turn that follows."""

import copy
import json
import random
import re
import sys
from datetime import date

import pytest
from chat_cases import NAMES, TOOL_LIST, TRL, tokenizer_for
from variants import usually

from rawloop import UsageError
from rawloop.text.chat.messages import as_messages
from rawloop.text.chat.reasoning import read_reply, tags_of
from rawloop.text.chat.render import render_turn, stop_tokens
from rawloop.text.chat.template import ChatTemplate
from rawloop.text.chat.transcript import MARK, Transcript
from rawloop.text.rl import tools

pytestmark = pytest.mark.skipif(not TRL, reason="needs trl's templates")
# The diffusion model's template opens a turn after a tool's result only once that turn is past.
CAUSAL = [name for name in NAMES if not name.startswith("diffusion")]
TEMPLATES = usually(CAUSAL, [name for name in CAUSAL if not name.endswith("_training")])
ASK, AGAIN, LAST = ({"role": "user", "content": text} for text in ("How high?", "Sure?", "Thanks."))
MOST_USED = ["qwen3_5_think", "qwen3_5_nothink", "gemma4", "gptoss", "lfm2_2_5_v3", "nemotron_3_nano", "glm4_7"]
# The others that write calls do so in a format for which neither rawloop nor TRL has a reader.
READABLE = (
    "gemma4",
    "glm",
    "gptoss",
    "laguna",
    "lfm2_2_5",
    "lfm2_v2",
    "lfm3",
    "minicpm",
    "nemotron",
    "olmo3_i",
    "qwen3",
)


def call_of(name, *arguments):
    calls = [{"id": f"c{at:08}", "function": {"name": name, "arguments": one}} for at, one in enumerate(arguments)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def sampled(history, reply, template, extras):
    """Return the tokens and the text of a reply that is just as the template would train it, and its stop token."""
    turn = render_turn([*history, reply], template, extras)
    *tokens, stop = turn.tokens[turn.reply]
    decode = template.tokenizer.decode
    prompt = decode(turn.tokens[: turn.reply.start])
    return tokens, read_reply(decode(tokens), prompt, tags_of(template.tokenizer)), stop


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_of_an_episode_follows_what_the_template_writes(name, thinks):
    template = ChatTemplate(tokenizer := tokenizer_for(name), date=date.today().isoformat())
    extras = {"enable_thinking": thinks}
    exchanges = [
        ({"role": "assistant", "content": "4 m."}, [AGAIN]),
        ({"role": "assistant", "content": "Yes."}, [LAST]),
    ]
    try:
        read, extras = tools.call_reader(template, TOOL_LIST), extras | {"tools": TOOL_LIST}
        for at, ports in (
            (0, ["Brest"]),
            (0, ["Oban"]),
            (3, ["Cork", "Bude"][: 2 - name.startswith(("llama", "gptoss"))]),
        ):
            results = [{"role": "tool", "name": "tide_at", "content": f"{port}: 4"} for port in ports]
            exchanges.insert(at, (call_of("tide_at", *({"port": port} for port in ports)), results))
    except UsageError:
        read = None
        assert not name.startswith(READABLE)
    transcript, history = Transcript(template, [ASK], extras), [ASK]
    for number, (reply, new) in enumerate(exchanges):
        reply, *new = as_messages([reply | ({"reasoning_content": f"Thought {number}."} if thinks else {}), *new], "")
        tokens, text, stop = sampled(history, reply, template, extras)
        if f"Thought {number}." not in text:
            reply.pop("reasoning_content", None)
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        assert not read or (read(text) == calls and stop in stop_tokens(template))
        transcript.add(tokens, text, [call["name"] for call in calls], new)
        history += [reply, *new]
        assert tokenizer.decode(transcript.context()) == template.render(history, extras, ask=True)


def book(code: str, note: str, seats: int, share: float, paid: bool, names: list[str], extra: dict) -> str:
    """Book a crossing.

    Args:
        code: A postcode.
        note: Any text.
        seats: How many.
        share: Of the fare.
        paid: Whether it is.
        names: Who goes.
        extra: Anything else.
    """


BOOKING = {"code": "75001", "note": 'Don\'t say "no",\nor f(x) \\ é', "seats": 2, "share": 0.25, "paid": False}
BOOKING |= {"names": ["a, b", "7"], "extra": {"deck": [1, {"dog": True}]}}


@pytest.mark.parametrize("name", MOST_USED)
def test_arguments_keep_their_types_and_a_broken_call_is_an_error(name):
    template, extras = ChatTemplate(tokenizer_for(name)), {"tools": tools.describe([book]), "enable_thinking": True}
    read = tools.call_reader(template, extras["tools"])
    reply = call_of("book", BOOKING) | {"reasoning_content": "So, f(x) is 2."}
    _, text, _ = sampled([ASK], reply, template, extras)
    assert json.dumps(read(text), sort_keys=True) == json.dumps(
        [{"name": "book", "arguments": BOOKING}], sort_keys=True
    )
    assert [*map(type, read(text.says[: text.says.index("75001") + 3]))] == [str]  # it is cut short
    assert read("Well, book(seats=2) is a call.") == []
    opening = next(opening for opening, closing in tags_of(template.tokenizer) if closing in text)
    assert read(read_reply(text.says, opening, tags_of(template.tokenizer))) == []  # it stands in an open thought


def test_the_tokenizers_own_response_template_comes_first_and_trl_last(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    for name in ("qwen3", "llama3_2", "gptoss", "lfm2_2_5_v3"):
        tools.call_reader(ChatTemplate(copy.copy(tokenizer_for(name))), TOOL_LIST)
    with pytest.raises(UsageError, match=r"cannot be read back.*rawloop\[tools]"):
        tools.call_reader(ChatTemplate(copy.copy(tokenizer_for("qwen3_5_think"))), TOOL_LIST)
    tokenizer = copy.copy(tokenizer_for("mistral_medium_3_5"))
    call = {"open_pattern": r"\[TOOL_CALLS](?P<name>\w+)\[ARGS]", "close": "</s>", "content": "json", "repeats": True}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "[/INST]", "fields": {"tool_calls": call}}
    read = tools.call_reader(ChatTemplate(tokenizer), TOOL_LIST)
    assert read('[TOOL_CALLS]tide_at[ARGS]{"port": "Oban"}') == [{"name": "tide_at", "arguments": {"port": "Oban"}}]


def test_a_reader_that_misreads_is_refused_or_named(capsys):
    with pytest.raises(UsageError, match="Mend read_calls"):
        tools.call_reader(ChatTemplate(tokenizer_for("qwen3")), TOOL_LIST, lambda reply: [])
    tools.call_reader(ChatTemplate(copy.copy(tokenizer_for("lfm2_2_5"))), TOOL_LIST)  # it writes quotes unescaped
    assert "are misread" in capsys.readouterr().out


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize("thought", [HARMONY, ""])
def test_gpt_oss_may_name_the_tool_after_the_channel(thought):
    template = ChatTemplate(tokenizer := tokenizer_for("gptoss"))
    said = thought + '<|channel|>commentary to=functions.tide_at <|constrain|>json<|message|>{"port":"Oban"}'
    text, extras = read_reply(said, "", tags_of(tokenizer)), {"tools": TOOL_LIST}
    assert tools.call_reader(template, TOOL_LIST)(text) == [{"name": "tide_at", "arguments": {"port": "Oban"}}]
    transcript = Transcript(template, [ASK], extras)
    transcript.add(
        tokenizer.encode(said, add_special_tokens=False), text, ["tide_at"], [{"role": "tool", "content": "4"}]
    )
    result = (
        '<|call|><|start|>functions.tide_at to=assistant<|channel|>commentary<|message|>"4"<|end|><|start|>assistant'
    )
    assert tokenizer.decode(transcript.context()) == template.render([ASK], extras, ask=True) + said + result


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8", "gemma4", "gptoss", "nemotron_3_nano"])
def test_a_thought_that_was_cut_short_is_closed_or_dropped(name):
    template, extras = ChatTemplate(tokenizer := tokenizer_for(name)), {"enable_thinking": True}
    opening = {"gemma4": "<|channel>thought\n", "gptoss": "<|channel|>analysis<|message|>"}.get(name, "")
    text = read_reply(opening + "Hm", template.render([ASK], extras, ask=True), tags_of(tokenizer))
    transcript = Transcript(template, [ASK], extras)
    transcript.add(tokenizer.encode(text, add_special_tokens=False), text, [], [AGAIN])
    history = [ASK, {"role": "assistant", "content": "", "reasoning_content": "Hm"}, AGAIN]
    texts = tokenizer.decode(transcript.context()), template.render(history, extras, ask=True)
    assert texts[0].replace("\n", "") == texts[1].replace("\n", "")  # a template may trim the empty answer's line


@pytest.mark.parametrize(
    "name", [*MOST_USED, "gemma4_v2", "llama3_2", "qwen2_5", "qwen3", "minicpm5", "olmo3_instruct"]
)
def test_any_jumble_of_a_replys_parts_is_read_and_rendered(name):
    template, extras = ChatTemplate(tokenizer := tokenizer_for(name)), {"tools": TOOL_LIST, "enable_thinking": True}
    read, draw = tools.call_reader(template, TOOL_LIST), random.Random(0)
    _, whole, _ = sampled([ASK], call_of("tide_at", {"port": "Oban"}) | {"reasoning_content": "Hm."}, template, extras)
    parts = [
        whole,
        whole.says,
        f"<think>So.</think>{whole.says}",
        *re.split(r"(?=[<\s])", whole),
        "<think>",
        "</think>",
        "\n",
        " ",
        "",
        "\ufdd1",
    ]
    for _ in range(16):
        transcript, context = Transcript(template, [ASK], extras), template.render([ASK], extras, ask=True)
        for number in range(3):
            text = read_reply("".join(draw.choices(parts, k=draw.randint(0, 4))), context, tags_of(tokenizer))
            names = [call["name"] if isinstance(call, dict) else "" for call in read(text)]
            new = [{"role": "tool", "name": name, "content": f"Next {number}"} for name in names]
            new = new or [{"role": "user", "content": f"Next {number}"}]
            transcript.add(tokenizer.encode(text, add_special_tokens=False), text, names, new)
            context = tokenizer.decode(transcript.context())
            assert MARK not in context and "mark" not in context and text.says.strip() in context
            assert all(f"Next {earlier}" in context for earlier in range(number + 1))
