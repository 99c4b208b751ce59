"""Every chat template that llama.cpp keeps, beside transformers. `pytest -s` prints the counts."""

import collections
import datetime
import re

import pytest
import transformers

from samebits.data.chat import ChatTemplate, read_messages
from samebits.errors import InputError
from tests import environments
from tests.data.text_samples import make_codec

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
FIELDS = {
    "stop": {"type": "string", "description": "Where"},
    "line": {"type": "integer", "description": "Which"},
}
PARAMETERS = {"type": "object", "properties": FIELDS, "required": ["stop"]}
TOOLS = [{"type": "function", "function": {"name": "bus", "description": "Times", "parameters": PARAMETERS}}]


# What the assistant says is called SAID or THOUGHT, and what it is told is called GIVEN.
def given(role, n):
    more = {"tool_call_id": f"call0000{n}", "name": "bus"} if role == "tool" else {}
    return {"role": role, "content": f"GIVEN{role}{n}", **more}


def answer(n, *, text=True, thought=None, calls=()):
    message = {"role": "assistant", "content": f"SAID{n}" * text} | (
        {thought: f"THOUGHT{n}"} if thought else {}
    )
    for call in calls:
        function = {"name": "bus", "arguments": {"stop": f"SAID{n}{call}", "line": 8640 + call}}
        message.setdefault("tool_calls", []).append(
            {"id": f"call0000{call}", "type": "function", "function": function}
        )
    return message


def inline(n):
    return {"role": "assistant", "content": f"<think>\nTHOUGHT{n}\n</think>\n\nSAID{n}"}


FIRST, SECOND, RESULT, THINKS = given("user", 1), given("user", 2), given("tool", 1), "reasoning_content"
CONVERSATIONS = {
    "text": [FIRST, answer(1)],
    "several turns": [given("system", 1), FIRST, answer(1), SECOND, answer(2)],
    "reasoning": [FIRST, answer(1, thought=THINKS)],
    "reasoning twice": [FIRST, answer(1, thought="thinking"), SECOND, answer(2, thought="reasoning")],
    "reasoning in the text": [FIRST, inline(1), SECOND, inline(2)],
    "a call": [FIRST, answer(1, text=False, calls=[1])],
    "a call and later turns": [FIRST, answer(1, text=False, calls=[1]), RESULT, answer(2), SECOND, answer(3)],
    "text and two calls": [FIRST, answer(1, calls=[1, 2]), RESULT, given("tool", 2), answer(2)],
    "calls with reasoning": [
        *(FIRST, answer(1, text=False, thought=THINKS, calls=[1]), RESULT, answer(2, thought=THINKS)),
        *(SECOND, answer(3, text=False, thought=THINKS, calls=[2])),
    ],
}
SAID = re.compile(r"(?:SAID|THOUGHT)\d+|864\d")


class Midnight(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2031, 3, 1)


def outcome(chat, upstream, messages, tools):
    def theirs(count=None, **options):
        try:
            return upstream.apply_chat_template(messages[:count], tools, tokenize=False, **options)
        except Exception:
            return ""

    expected, forgot = theirs(), []
    try:
        variables = {"tools": tools, "date": "2031-03-01"}
        text, spans = chat.render(read_messages(messages), variables, forgets=lambda: forgot.append(True))
    except InputError as error:
        if not expected:
            return "fails in transformers too"
        assert re.match(r"message \d", str(error))
        whole = set(SAID.findall(str(messages))) <= set(SAID.findall(expected))
        return "refused, though all of it is written" if whole else "refused, since a part is not written"

    assert text == expected
    scored = {n for start, end in spans for n in range(start, end)}
    assert all(found.start() in scored for found in SAID.finditer(text))
    assert not any(found.start() in scored for found in re.finditer("GIVEN", text))
    for index in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        before, through = theirs(index, add_generation_prompt=True), theirs(index + 1)
        if before and through.startswith(before) and text.startswith(through):
            assert scored >= set(range(len(before), len(through)))
    lost = set(SAID.findall(str(messages))) - set(SAID.findall(text))
    assert bool(lost) == bool(forgot) and not lost & set(SAID.findall(str(messages[-1])))
    # Some templates take the text beside a call for reasoning.
    beside_calls = {message["content"] for message in messages if "tool_calls" in message}
    assert all(word.startswith("THOUGHT") or word in beside_calls for word in lost)
    return "scored, with a warning of old reasoning" if lost else "scored whole"


@pytest.mark.slow
def test_a_turn_is_scored_whole_or_refused_by_name(monkeypatch, subtests):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Midnight)
    upstream = transformers.PreTrainedTokenizerFast(tokenizer_object=make_codec().tokenizer, **SPECIAL)
    paths, found = sorted(environments.llama_cpp_templates().glob("*.jinja")), {}
    for path in paths:
        upstream.chat_template = path.read_text(encoding="utf-8")
        chat = ChatTemplate(upstream.chat_template, SPECIAL)
        for name, messages in CONVERSATIONS.items():
            with subtests.test(f"{path.stem}: {name}"):
                tools = TOOLS if "call" in name or "tool_use" in path.name else None
                found[path.stem, name] = outcome(chat, upstream, messages, tools)
    print(len(paths), "templates:", dict(collections.Counter(found.values())))
    assert len(paths) == 82
    # Gemma 4 writes a tool's result between the call and the text of one turn.
    needless = [key for key, result in found.items() if result == "refused, though all of it is written"]
    assert needless == [("google-gemma-4-31B-it", "text and two calls")]
    assert all(
        result.startswith("scored")
        for (stem, _), result in found.items()
        if re.match("Qwen-Qwen3|Qwen3.5", stem)
    )
