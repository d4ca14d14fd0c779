"""Chats under every template that TRL ships, against one row for each reply that transformers alone renders."""

from datetime import date

import pytest
from chat_cases import NAMES, TOOL_LIST, TRL, tokenizer_for
from tiny import byte_tokenizer
from variants import usually

from rawloop import UsageError
from rawloop.text.chat import render
from rawloop.text.chat.messages import as_messages
from rawloop.text.chat.render import encode_chat, stop_tokens
from rawloop.text.chat.template import ChatTemplate

# Each `_training` template is another one with tags added that rawloop does not use.
TEMPLATES = usually(NAMES, [name for name in NAMES if not name.endswith("_training")])
TOOLS = {"tools": TOOL_LIST}


def conversation(exchanges, *, reasoning=False, calls=0):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges):
        thought = {"reasoning_content": f"Thought {number}."} if reasoning else {}
        messages.append({"role": "user", "content": f"Question {number}?"})
        for call in range(calls * (number % 2)):
            function = {"name": "tide_at", "arguments": {"port": f"Port{number}{call}"}}
            messages.append({"role": "assistant", "content": None, "tool_calls": [{"function": function}], **thought})
            messages.append({"role": "tool", "content": f"Result {number}{call}"})
        messages.append({"role": "assistant", "content": f"Answer {number}.", **thought})
    return as_messages(messages, "here")


def replies_in_context(encoded, tokenizer):
    """Return the text that each trained run of tokens sees, and its own."""
    found, path = [], []
    for at, (token, position) in enumerate(zip(encoded.tokens, encoded.positions, strict=True)):
        path[position:] = [token]
        if encoded.trained[at] and not encoded.trained[at - 1]:
            start = position
        if encoded.trained[at] and (at + 1 == len(encoded.tokens) or not encoded.trained[at + 1]):
            found.append((tokenizer.decode(path[:start]), tokenizer.decode(path[start:])))
    return found


def accepted(template, messages, tools=None):
    """Some templates refuse a system turn, and some leave it out."""
    try:
        return messages if "Be brief." in template.render(messages, tools) else messages[1:]
    except UsageError:
        return messages[1:]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_reply_is_what_follows_the_generation_prompt_up_to_its_stop_token(name):
    tokenizer = tokenizer_for(name)
    template = ChatTemplate(tokenizer, date=date.today().isoformat())  # as transformers itself prints it
    messages = accepted(template, conversation(3, reasoning=True))
    encoded = encode_chat(messages, template)
    found, stop = replies_in_context(encoded, tokenizer), tokenizer.decode(stop_tokens(template)[0])
    assert len(found) == 3

    def stock(turns, **options):
        turns = [turn | {"thinking": turn.get("reasoning_content")} if len(turn) > 2 else turn for turn in turns]
        turns = [turn | {"reasoning": turn["thinking"]} if len(turn) > 2 else turn for turn in turns]
        if template.parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)

    for number, (context, reply) in enumerate(found):
        index = messages.index(conversation(3, reasoning=True)[2 + 2 * number])
        prompt, whole = stock(messages[:index], add_generation_prompt=True), stock(messages[: index + 1])
        # A token that spans the prompt's last space belongs to the reply.
        assert prompt.startswith(context) and f"Question {number}?" in context and "Question" not in reply
        assert reply.endswith(stop) and reply.count(stop) == 1 and f"Answer {number}." in reply
        if whole.startswith(prompt):
            assert context.rstrip(" ") == prompt.rstrip(" ") and (whole + stop).startswith(context + reply)
        assert (f"Thought {number}." in reply) == (f"Thought {number}." in whole)
        assert (f"Thought {number}." in reply) != ("whose reasoning the chat template leaves out" in encoded.notes)
        assert ("Be brief." in context) == (messages[0]["role"] == "system")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_call_is_trained_or_refused_and_a_long_chat_needs_only_its_recent_turns(name, monkeypatch):
    tokenizer = tokenizer_for(name)
    template = ChatTemplate(tokenizer)
    messages, tools = accepted(template, conversation(4, reasoning=True, calls=3), TOOLS), TOOLS
    if not template.writes_calls:
        with pytest.raises(UsageError, match=r"no way to write tool calls|refuses the conversation"):
            encode_chat(messages, template, tools)
        messages, tools = accepted(template, conversation(10, reasoning=True)), None
    elif "tide_at" not in template.render(messages[:2], tools, ask=True):
        with pytest.raises(UsageError, match="leaves out a row's tools"):
            encode_chat(messages, template, tools)
        tools = {}
    encoded = encode_chat(messages, template, tools)
    replies = [reply for _, reply in replies_in_context(encoded, tokenizer)]
    assert len(replies) == 10 and not any("Result" in reply or "Question" in reply for reply in replies)
    assert tools is None or ("Port10" in replies[1] and "{'port'" not in replies[1] and "Port12" in replies[3])
    monkeypatch.setattr(render, "MAX_WHOLE_RENDERS", 100)
    assert encode_chat(messages, template, tools) == encoded


@pytest.mark.skipif(not TRL, reason="needs trl")
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "glm4moe", "llama3_2"])
@pytest.mark.parametrize("grow", [lambda n: (n, 1), lambda n: (2, n)], ids=["exchanges", "calls in one exchange"])
def test_the_text_rendered_grows_in_proportion_to_the_turns(name, grow):
    template, rendered = ChatTemplate(tokenizer_for(name)), []
    render = template.render
    template.render = lambda *args, **options: rendered.append(render(*args, **options)) or rendered[-1]
    totals = []
    for exchanges, calls in map(grow, (20, 80)):
        rendered.clear()
        encode_chat(conversation(exchanges, reasoning=True, calls=calls), template, TOOLS)
        totals.append(sum(map(len, rendered)))
    assert totals[1] < 4.5 * totals[0]


def homemade(turn, start="", prompt="<start>assistant:"):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<start>", "<end>"]})
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    tokenizer.chat_template = start + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return ChatTemplate(tokenizer)


TURN = "<start>{{ m.role }}:{{ m.content }}<end>"
HOMEMADE = {
    "a default system turn": (homemade(TURN + " ", "<start>system:assistant<end>"), "{}<end>"),
    "its own BOS, and trimming": (homemade(TURN.replace("content", "content | trim"), "{{ bos_token }}"), "{}<end>"),
    "no generation prompt": (
        homemade("{{ bos_token + '(I) ' + m.content + ' (/I)' if m.role == 'user' else m.content + ' </s>' }}", "", ""),
        "{} </s>",
    ),
    "another last turn": (
        homemade(TURN.replace(":", ":{{ '(thinks)' if loop.last and m.role != 'user' }}")),
        "(thinks){}<end>",
    ),
    "numbered turns": (
        homemade("{{ loop.index }}" + TURN, "", "{{ messages | length + 1 }}<start>assistant:"),
        "{}<end>",
    ),
}


@pytest.mark.parametrize("name", HOMEMADE)
def test_replies_that_also_occur_elsewhere_are_trained_only_where_they_are_replies(name):
    template, form = HOMEMADE[name]
    turns = ["assistant", "assistant", "好 ba", "好 ba", "again", "ke"] * 4
    messages = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(turns)]
    found = replies_in_context(encode_chat(messages, template), template.tokenizer)
    assert [reply for _, reply in found] == [form.format(reply) for reply in turns[1::2]]
    assert [context for context, _ in found] == [template.render(messages[:at], ask=True) for at in range(1, 24, 2)]


def test_a_template_that_cannot_teach_stopping_is_refused():
    with pytest.raises(UsageError, match="could not learn to stop"):
        encode_chat(conversation(1), homemade("{{ m.role }}: {{ m.content }}. ", "", "assistant:"))


def test_what_a_template_leaves_out_is_counted_or_refused():
    template = homemade("{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}")
    system, ask, reply = conversation(1, reasoning=True)
    notes = {"whose reasoning the chat template leaves out", "with the unused message field 'mood'"}
    assert encode_chat([ask | {"mood": "calm"}, reply], template).notes == notes
    for messages, extras, named in (
        ([system, ask, reply], {}, "the system turn"),
        ([ask, {"role": "judge", "content": "Go on."}, reply], {}, "the judge turn"),
        ([ask, reply], TOOLS, "a row's tools"),
        ([ask, reply], {"custom_instructions": "Be brief."}, "does not read custom_instructions"),
    ):
        with pytest.raises(UsageError, match=named):
            encode_chat(messages, template, extras)
    judged = encode_chat([ask, {"role": "judge", "content": "Go on."}, reply], homemade(TURN))
    assert "with the unknown role 'judge', which is read but not trained" in judged.notes
    shouting = homemade(TURN.replace("content", "content | replace('brief', 'BRIEF')"))
    assert "Be BRIEF." in shouting.tokenizer.decode(encode_chat([system, ask, reply], shouting).tokens)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "assistant"}, "message 1 needs a role and a content"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "may be 0 .* or 1"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{a"}}]}, "not valid JSON"),
        ({"from": "function_call", "value": "[1]"}, "without a name"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "part of type 'image_url'"),
    ],
)
def test_bad_messages_are_named(turn, message):
    with pytest.raises(UsageError, match=f"^line 3: .*{message}"):
        as_messages([turn], "line 3")
