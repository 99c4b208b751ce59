import pytest
import transformers

from samebits.data.chat import CHATML, ChatTemplate, read_messages
from samebits.errors import InputError
from tests.data.text_samples import make_codec, turns

# Each template marks its assistant's part for transformers. The tests also take the marks out.
PLAIN = (
    "{{ eos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.reasoning_content }}{{ m.tool_calls }}"
    "{{ m.content | trim + '\\n' }}{% endgeneration %}"
    "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# As Qwen's: only the answers after the last question keep their reasoning.
REASONING = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content + '<|im_end|>\\n' }}{% continue %}{% endif %}"
    "{% generation %}"
    "{% if loop.index > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ '<|im_end|>\\n' }}"
    "{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONVERSATION = [
    {"role": "system", "content": "the cat"},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [{"name": "<é>"}]},
    {"role": "tool", "content": "1984"},
    {"role": "assistant", "content": "the cat", "reasoning_content": "so"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "世界 🙂", "reasoning_content": "well"},
]


def unmarked(template):
    return template.replace("{% generation %}", "").replace("{% endgeneration %}", "")


@pytest.mark.parametrize("change", [str, unmarked])
@pytest.mark.parametrize("template", [PLAIN, REASONING], ids=["plain", "reasoning"])
def test_ids_and_assistant_mask_equal_transformers(template, change):
    codec, tools = make_codec(change(template)), [{"name": "<é>", "description": "b"}]
    upstream = transformers.PreTrainedTokenizerFast(
        tokenizer_object=codec.tokenizer, eos_token="<|endoftext|>"
    )
    expected = upstream.apply_chat_template(
        CONVERSATION, tools, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, scored = codec.encode_spans(*codec.chat.render(read_messages(CONVERSATION), {"tools": tools}))
    assert ids == expected["input_ids"] and 0 < scored.sum() < len(ids)
    assert scored.tolist() == expected["assistant_masks"]


def test_what_closes_the_whole_conversation_is_no_part_of_an_earlier_turn():
    closing = CHATML + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"
    text, spans = ChatTemplate(closing, {}).render(turns("a", "b", "c", "d"))
    assert [text[start:end] for start, end in spans] == ["b<|im_end|>\n", "d<|im_end|>\n<|endoftext|>"]


def test_a_prompt_ends_where_the_answer_begins():
    codec = make_codec()
    messages = read_messages([{"role": "User", "content": [{"type": "text", "text": "hi"}], "name": None}])
    assert codec.chat.prompt(messages) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages | length }}", "message 2: the chat template leaves out all or part of its `content`"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_bad_input(template, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(template, {}).render(turns("a", "b"))
