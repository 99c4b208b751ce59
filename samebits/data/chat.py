"""Conversations through a chat template, and the parts of the result that the assistant says."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits.errors import InputError, at, suggest

Message = dict[str, Any]
Span = tuple[int, int]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""The template of a tokenizer that is trained here."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Unicode keeps these characters for a program's own use: they are in no text.
_OPEN, _CLOSE, _MARK = "\ufdd0", "\ufdd1", "\ufdd2"


def read_messages(value: Any) -> list[Message]:
    """A checked copy, in which every role is in lower case and every content is text."""
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"expected a list of messages, found {value!r:.60}")
    messages = []
    for number, message in enumerate(value, start=1):
        with at(f"message {number}"):
            messages.append(_read_message(message))
    return messages


def _read_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(f"expected `role` and `content`, found {message!r:.60}")
    if (role := str(message["role"]).strip().lower()) not in _ROLES:
        raise InputError(f"unknown role {message['role']!r}; {suggest(role, _ROLES)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"`content` has to be text, not {content!r:.60}")
    return {
        **{key: item for key, item in message.items() if item is not None},
        "role": role,
        "content": content,
    }


class _Generation(jinja2.ext.Extension):
    """`{% generation %}...{% endgeneration %}`, with which a template shows the assistant's part itself."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body, lineno=line)

    def enclose(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which chat models have not seen."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _shared_length(a: str, b: str) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ChatTemplate:
    """A Jinja template as Hugging Face tokenizers carry it. It runs in Jinja's sandbox.

    `special_tokens` are its variables `bos_token`, `eos_token` and so on.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source, {**special_tokens, "raise_exception": _refuse})
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise InputError(f"the chat template is not valid Jinja ({error})") from None

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> str:
        """The conversation, up to where the assistant's next answer begins."""
        return self._text(messages, tools, prompt=True)

    def render(self, messages: Sequence[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and the characters of each assistant turn: without its header, with its ending."""
        marked = self._run(messages, tools, prompt=False)
        text = marked.replace(_OPEN, "").replace(_CLOSE, "")
        if _OPEN in marked:
            bounds = [found.start() - n for n, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))]
            return text, list(zip(bounds[::2], bounds[1::2], strict=False))
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._find_turn(text, messages, index, tools) for index in turns]

    def _find_turn(self, text: str, messages: Sequence[Message], index: int, tools: Any) -> Span:
        before = self.prompt(messages[:index], tools) if index else None
        start = len(before) if before is not None and text.startswith(before) else None
        if start is not None and text.startswith(through := self._text(messages[: index + 1], tools)):
            return start, len(through)

        # Some templates write a turn differently once others follow it; Qwen's drop its reasoning. So the
        # whole conversation is written again with a mark for this turn, and what changes is the turn.
        stand_in = {key: item for key, item in messages[index].items() if key in ("role", "tool_calls")}
        upto = [*messages[:index], stand_in | {"content": _MARK}]
        head, found, tail = self._text([*upto, *messages[index + 1 :]], tools).partition(_MARK)
        if not found or not text.endswith(tail):
            raise InputError(
                f"message {index + 1} cannot be found in the chat template's output; "
                "enclose the assistant's part of the template in {% generation %} and {% endgeneration %}"
            )
        ending = self._text(upto, tools).partition(_MARK)[2]
        if not tail.startswith(ending):  # Its last part closes the conversation rather than the turn.
            ending = re.sub(r"[^>\s]*\Z", "", ending[: _shared_length(ending, tail)])
        changed = _shared_length(head, text)
        return changed if start is None else min(start, changed), len(text) - len(tail) + len(ending)

    def _text(self, messages: Sequence[Message], tools: Any, *, prompt: bool = False) -> str:
        return self._run(messages, tools, prompt=prompt).replace(_OPEN, "").replace(_CLOSE, "")

    def _run(self, messages: Sequence[Message], tools: Any, *, prompt: bool) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template stops on these messages: {error}") from None
