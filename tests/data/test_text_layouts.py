"""What a row of text or chat says about itself is honoured, or refused by name."""

import json
import subprocess
import sys

import pytest
import transformers
from tokenizers import Tokenizer

from samebits.data import text_files
from samebits.data.chat import read_template_options
from samebits.data.rows import Rows
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from tests.conftest import ROOT
from tests.data.test_text import decoded, read
from tests.data.text_samples import make_codec, prose, tokenizer_files, turns, write_rows

# Like Qwen3.5's, it needs a user, thinks only after the last one, parts text from calls, and walks arguments.
TEMPLATE = (
    "{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% if not users %}{{ raise_exception('no user') }}{% endif %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ '(quick)' if enable_thinking is false else '(hm)' }}{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ ' / ' if m.content }}{{ call.function.name }}"
    "{% for key, x in call.function.arguments | items %} {{ key }}={{ x }}{% endfor %}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{{ '(quick)' if enable_thinking is false else '(hm)' }}{% endif %}"
)
FUNCTION = {"name": "bus", "parameters": {"line": "number"}}
TOOLS, CALL = [{"type": "function", "function": FUNCTION}], {"name": "bus", "arguments": {"line": 4}}
AS_TEXT = CALL | {"arguments": '{"line": 4}'}
SYSTEM = [{"role": "system", "content": "s"}]


def called(call, **more):
    asked = [*turns("a"), {"role": "assistant", "content": "", "tool_calls": [{"function": call}]} | more]
    return [*asked, {"role": "tool", "content": "r"}, *turns("", "b", "c", "d")[1:]]


def shared_gpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.mark.parametrize(
    ("row", "messages", "variables", "answers"),
    [
        (
            {"messages": called(CALL), "tools": TOOLS},
            called(CALL),
            {"tools": TOOLS},
            ["bus line=4", "b", "d"],
        ),
        (
            {"messages": json.dumps(called(AS_TEXT)), "tools": json.dumps(TOOLS)},
            called(CALL),
            {"tools": TOOLS},
            ["bus line=4", "b", "d"],
        ),
        (
            {
                "messages": called(CALL, content=None, tool_calls=None, function_call=AS_TEXT, weight=0),
                "functions": [FUNCTION],
            },
            called(CALL),
            {"tools": TOOLS},
            ["b", "d"],
        ),
        (
            {
                "conversations": shared_gpt(
                    ("human", "a"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "r"),
                    ("gpt", "b"),
                    ("human", "c"),
                    ("gpt", "d"),
                )
            },
            called(CALL),
            {},
            ["bus line=4", "b", "d"],
        ),
        (
            {"system": "s", "messages": turns("a", "b", "c", "d")[1:]},
            SYSTEM + turns("a", "b", "c", "d")[1:],
            {},
            ["b", "d"],
        ),
        ({"system": "s", "prompt": "a", "completion": "b"}, SYSTEM + turns("a", "b"), {}, ["b"]),
        (
            {"instruction": "c", "input": "e", "output": "d", "history": [["a", "b"]]},
            turns("a", "b", "c\n\ne", "d"),
            {},
            ["b", "d"],
        ),
        (
            {"messages": turns("a", "b"), "chat_template_kwargs": {"enable_thinking": False}},
            turns("a", "b"),
            {"enable_thinking": False},
            ["b"],
        ),
    ],
)
def test_a_row_gives_transformers_text_and_scores_the_answers(row, messages, variables, answers, caplog):
    codec = make_codec(TEMPLATE)
    upstream = transformers.PreTrainedTokenizerFast(tokenizer_object=codec.tokenizer, chat_template=TEMPLATE)
    expected = upstream.apply_chat_template(messages, tokenize=False, **variables)
    scored = "".join(f"{answer}<|im_end|>\n" for answer in answers)
    assert decoded(read(Rows([row], "data"), 512, codec)) == [(expected, scored)]
    assert not caplog.text


def test_a_template_that_wants_arguments_as_text_gets_text():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}{{ m.content }}.{% endfor %}"
    )
    assert decoded(read(Rows([{"messages": called(AS_TEXT)[:2]}], "data"), codec=make_codec(template))) == [
        ('a.bus{"line": 4}.', 'bus{"line": 4}.')
    ]


def test_template_options_are_passed_and_those_without_effect_are_named(caplog):
    options = read_template_options(["enable_thinking=false", "effort = low"])
    rows = Rows([{"messages": turns("a", "b"), "id": number} for number in range(2)], "data")
    assert "(quick)b" in decoded(read(rows, 128, make_codec(TEMPLATE), template_options=options))[0][0]
    assert caplog.messages == ["These columns of the data are not used: id, effort (by the chat template)."]
    with pytest.raises(InputError, match="has to look like enable_thinking=false"):
        read_template_options(["enable_thinking"])


def test_an_instruction_without_a_chat_template_is_a_prompt_and_a_mask_counts():
    codec = TextCodec(Tokenizer.from_buffer(tokenizer_files()["tokenizer.json"]), {})
    rows = [
        {"instruction": "a", "context": "b", "response": "c"},
        {"input_ids": codec.encode("x#y"), "completion_mask": [0, 0, 1]},
    ]
    assert decoded(read(Rows(rows, "data"), codec=codec)) == [
        ("a\n\nb\n\nc<|endoftext|>", "c<|endoftext|>"),
        ("x#y", "y"),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"system": "t", "messages": SYSTEM + turns("a", "b")}, "`system` differs"),
        ({"messages": turns("a", "b"), "tools": "bus"}, "`tools`, line 1: is not valid JSON"),
        ({"messages": called(CALL | {"arguments": "{line"})}, "`arguments`, line 1: is not valid JSON"),
        ({"messages": called(CALL, weight=0.5)}, "`weight` is 0.5"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(row, message):
    with pytest.raises(InputError, match=message):
        read(Rows([row], "data"), 512, make_codec(TEMPLATE))


@pytest.mark.parametrize("name", ["rows.jsonl.txt", "rows.txt"])
def test_rows_in_a_text_file_are_rows(name, tmp_path):
    assert decoded(read(write_rows(tmp_path / name, [{"id": 1, "text": "a"}])))[0][0] == "a<|endoftext|>"


@pytest.mark.parametrize("names", [("train.jsonl", "test.jsonl"), ("train/a.txt", "valid/a.txt", "b.txt")])
def test_a_folder_of_several_splits_is_refused(names, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / name, [{"text": "a"}])
    with pytest.raises(InputError, match="has the splits"):
        read(tmp_path)


def test_a_row_that_is_too_large_is_called_so_wherever_it_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 1000)
    for shift in ("", "a"):
        with pytest.raises(InputError, match="line 1: the JSON is too large"):
            read(write_rows(tmp_path / "a.jsonl", [{"text": shift + "a " * 600}]))


def test_a_long_row_has_the_tokenizers_ids_and_its_spans():
    codec, text = make_codec(), prose(150_000)
    whole = codec.tokenizer.encode(text)
    ids, inside = codec.encode_spans(text, [(400_000, 400_100)])
    assert codec.encode(text) == ids == whole.ids
    assert inside.tolist() == [end > 400_000 and start < 400_100 for start, end in whole.offsets]


@pytest.mark.slow
def test_a_row_of_ten_megabytes_takes_little_memory(tmp_path):
    script = (
        "import pathlib, resource, sys; from tests.data.test_text import read\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024\n"
        "before = peak(); read(pathlib.Path(sys.argv[1])); print(peak() - before)"
    )
    path = write_rows(tmp_path / "a.jsonl", [{"text": prose(10_000) * 230}])
    assert path.stat().st_size > 9e6
    assert int(subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT)) < 4e8
