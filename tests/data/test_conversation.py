"""A row gets the ids that the runtime will see, and all of its answers are scored or it is refused."""

import datetime
import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from samebits.data.bad_rows import BadRows
from samebits.data.chat import CHATML
from samebits.data.conversation import RowEncoder
from samebits.data.earlier_rules import EarlierEncoder
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.models.assets import Assets
from tests.data.text_samples import make_codec, prose, turns

HEAD = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
END = "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
CALLS = "{% set last = loop.last %}{% for c in m.tool_calls or [] %}<call {{ c.name }} {{ c.arguments.line }}"
CALL_FIRST = HEAD + CALLS + ">{% endfor %}{{ m.content }}" + END + "<think>{% endif %}"
LATE_ID = (
    HEAD + "{{ m.content }}" + CALLS + "{{ '' if last else ' #' + c.id }}>{% endfor %}" + END + "{% endif %}"
)
FORGETS = HEAD + "{{ m.reasoning_content if loop.last }}{{ m.content }}" + END + "{% endif %}"


def talk(**arguments):
    calls = [{"id": "c1", "name": "bus", "arguments": {"line": 4, **arguments}}]
    called = {"role": "assistant", "content": "", "tool_calls": calls}
    return [*turns("a"), called, {"role": "tool", "content": "r"}, *turns("", "b")[1:]]


def encoded(row, codec, encoder=RowEncoder, **variables):
    """The text of all of the row's ids, and of those that are scored."""
    tokens = encoder(lambda: codec, variables, BadRows()).encode_row(row)
    scored = [i for i, is_scored in zip(tokens.ids, tokens.scored, strict=True) if is_scored]
    return tuple(codec.tokenizer.decode(ids, False) for ids in (tokens.ids, scored))


@pytest.mark.parametrize(("template", "call"), [(CALL_FIRST, "<call bus 4>"), (LATE_ID, "<call bus 4 #c1>")])
def test_a_call_is_scored_however_later_turns_change_it(template, call):
    assert encoded(talk(), make_codec(template))[1] == f"{call}<|im_end|>\nb<|im_end|>\n"


def test_an_ending_that_comes_only_with_the_next_message_is_scored():
    template = (
        "{% for m in messages %}{{ '<end>' if not loop.first }}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    codec = make_codec(template + "{{ '<end><assistant>' if add_generation_prompt }}")
    assert encoded(turns("a", "b", "c", "d"), codec)[1] == "b<end>d"


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (CHATML, talk(), "leaves out all or part of its `tool_calls`"),
        (LATE_ID, talk(stop="pier"), "leaves out all or part of its `tool_calls`"),
        (CHATML, [*turns("a"), {"role": "assistant", "content": "b", "thinking": "b"}], "its reasoning"),
        (
            CHATML.replace("content", "content.split('</think>')[-1]"),
            turns("a", "<think>c</think>b"),
            "`content`",
        ),
        (
            CALL_FIRST.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
            talk(),
            "writes its `tool_calls` outside",
        ),
    ],
)
def test_a_turn_that_would_be_learned_in_part_is_refused(template, messages, error):
    with pytest.raises(InputError, match=f"message 2: the chat template .*{error}"):
        encoded(messages, make_codec(template))


def test_a_turn_that_is_not_learned_may_lose_a_part():
    messages = talk()
    messages[1]["weight"] = 0
    assert encoded(messages, make_codec())[1] == "b<|im_end|>\n"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_old_reasoning_may_be_dropped_and_one_warning_says_so(key, caplog):
    messages = [message | {key: "hm "} if n % 2 else message for n, message in enumerate(turns(*"abcd"))]
    encoder = RowEncoder(lambda: make_codec(FORGETS), {}, BadRows())
    encoder.encode_row(messages[:2])
    assert not caplog.messages
    encoder.encode_row(messages), encoder.encode_row(messages)
    assert len(caplog.messages) == 1 and "drops the reasoning of earlier turns" in caplog.text
    assert encoded(messages, make_codec(FORGETS))[1] == "b<|im_end|>\nhm d<|im_end|>\n"


def test_the_date_is_the_option_or_else_today():
    codec = make_codec("{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert codec.reads_date and not make_codec().reads_date
    assert encoded(turns("a", "b"), codec, date="2031-03-01")[0].startswith("01 Mar 2031<|im_start|>")
    written = datetime.datetime.strptime(encoded(turns("a", "b"), codec)[0][:11], "%d %b %Y")
    assert (datetime.datetime.now() - written).days in (0, 1)  # The tests may run over midnight.
    with pytest.raises(InputError, match="date is tomorrow; write it like"):
        encoded(turns("a", "b"), codec, date="tomorrow")


@pytest.mark.parametrize("in_config", [False, True])
def test_named_templates_travel_and_are_chosen_as_in_transformers(in_config, tmp_path):
    named = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML, "rag": "{{ documents }}"}
    upstream = transformers.PreTrainedTokenizerFast(tokenizer_object=make_codec().tokenizer)
    upstream.chat_template = None if in_config else named
    upstream.save_pretrained(tmp_path / "a")
    if in_config:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        path = tmp_path / "a" / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": listed}))
    (tmp_path / "b").mkdir()
    (assets := Assets.read(tmp_path / "a")).write(tmp_path / "b")
    upstream, codec = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "b"),
        TextCodec(assets.tokenizer, assets),
    )
    assert codec.templates == upstream.chat_template == named
    for tools in (None, [{"name": "bus"}]):
        expected = upstream.apply_chat_template(turns("a", "b"), tools, tokenize=False)
        assert encoded({"messages": turns("a", "b"), "tools": tools}, codec)[0] == expected
    lent = assets.with_tokenizer({"tokenizer_config.json": json.dumps({"chat_template": "other"}).encode()})
    assert TextCodec(assets.tokenizer, lent).templates == {"default": "other"}


def spaced_codec(kind):
    """Each of these puts a space before a text, and `<s>` before that."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
    tokenizer.decoder = (
        decoders.ByteLevel() if kind == "bytes" else decoders.Metaspace(prepend_scheme="never")
    )
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([prose(300), "0"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return TextCodec(tokenizer, {})


@pytest.mark.parametrize("kind", ["prepend", "first", "always", "bytes"])
def test_nothing_comes_between_a_prompt_and_its_completion(kind):
    codec = spaced_codec(kind)
    pairs = [("the cat", " sat"), ("the cat ", "sat"), ("the c", "at"), ("on.\n", "\nthe"), ("a</s>", "mat")]
    for prompt, completion in pairs:
        row = {"prompt": prompt, "completion": completion}
        assert encoded(row, codec) == (f"<s> {prompt}{completion}</s>", f"{completion}</s>")
        tokens = RowEncoder(lambda: codec, {}, BadRows()).encode_row(row)
        assert tokens.ids[: (~tokens.scored).sum()] == codec.tokenizer.encode(prompt).ids


def test_a_word_piece_goes_on_from_its_prompt():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "0": 1, "cat": 2, "cats": 3, "s": 4, "##s": 5}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    after = TextCodec(tokenizer, {}).encode_after
    assert (after("cat", "s"), after("cat ", "s"), after("cat", " s")) == ([5], [4], [4])


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_text_begins_with_one_opening_token(start):
    codec = spaced_codec("always")
    encoder, ids = RowEncoder(lambda: codec, {}, BadRows()), codec.tokenizer.encode("the cat").ids
    assert codec.encode_prompt(start + "the cat") == ids
    assert [i for part in encoder.encode_document([start + "the", " cat"]) for i in part] == ids
    for row, given in (
        ({"text": start + "the cat"}, 1),
        ({"prompt": start + "the", "completion": " cat"}, 2),
    ):
        tokens = encoder.encode_row(row)
        assert tokens.ids == [*ids, 1] and (~tokens.scored).sum() == given


ASKED = {"instruction": "Name it.", "output": "A cat."}


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"text": "### Instruction:\nName it.\n\n### Response:\nA cat."},
        ASKED | {"text": "", "messages": [], "conversation": "c17", "response": ""},
        ASKED | {"text": "Name it."},
        ASKED | {"messages": turns("Name it.", "A cat.")},
        {"conversations": turns("Name it.", "A cat."), "text": "user: Name it.\nassistant: A cat."},
        {"messages": turns("Name it."), "completion": "A cat."},
    ],
)
def test_a_row_in_two_layouts_is_read_in_the_one_that_tells_the_answer_apart(row):
    assert encoded(row, make_codec()) == encoded(turns("Name it.", "A cat."), make_codec())


def test_an_instruction_keeps_both_its_input_and_its_context():
    assert "Name it.\n\nb\n\nc<|im_end|>" in encoded(ASKED | {"input": "b", "context": "c"}, make_codec())[0]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (ASKED | {"text": "A cat. It sat on a mat."}, "both `instruction` and `text`"),
        (ASKED | {"response": "A dog."}, "`output` and `response` differ"),
        ({"messages": turns("a", "b"), "prompt": "a", "completion": "c"}, "both `messages` and `completion`"),
        (
            {"messages": turns("a", "b"), "conversations": turns("a", "c")},
            "both `messages` and `conversations`",
        ),
    ],
)
def test_a_row_whose_layouts_disagree_is_refused(row, error):
    with pytest.raises(InputError, match=error):
        encoded(row, make_codec())


def test_an_earlier_run_keeps_the_ids_that_it_began_with():
    """The expected values are those of the last release that wrote format version 2."""
    pair = {"prompt": "<s>the", "completion": "cat"}
    assert encoded(pair, spaced_codec("always"), EarlierEncoder) == ("<s><s> the cat</s>", " cat</s>")
    assert encoded(ASKED | {"text": "a"}, make_codec(), EarlierEncoder)[0] == "a<|endoftext|>"
    dated = make_codec("{{ strftime_now('%Y') if strftime_now is defined else 'once' }}" + CALL_FIRST)
    text, scored = encoded(talk(), dated, EarlierEncoder)
    assert text.startswith("once<") and scored == "<|im_end|>\nb<|im_end|>\n"
