"""Replies under every template that TRL ships: their calls, and the context of the turn that follows."""

import copy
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
from rawloop.text.chat.transcript import Transcript
from rawloop.text.rl import tools

pytestmark = pytest.mark.skipif(not TRL, reason="needs trl's templates")
# The diffusion model's template opens a turn after a tool's result only once that turn is past.
CAUSAL = [name for name in NAMES if not name.startswith("diffusion")]
TEMPLATES = usually(CAUSAL, [name for name in CAUSAL if not name.endswith("_training")])
ASK, AGAIN, LAST = ({"role": "user", "content": text} for text in ("How high?", "Sure?", "Thanks."))
MOST_USED = ["qwen3_5_think", "qwen3_5_nothink", "gemma4", "gptoss", "lfm2_2_5_v3", "nemotron_3_nano", "glm4_7"]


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
