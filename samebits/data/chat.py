"""Conversations through a chat template, and the parts of the result that the assistant says."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits import files, yamls
from samebits.errors import InputError, at, suggest

Message = dict[str, Any]
Span = tuple[int, int]
Variables = Mapping[str, Any]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""The template of a tokenizer that is trained here."""

NOW = "strftime_now"
"""The function with which a template asks for the date."""
DATE = "date"
"""The template option that fixes that date."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
"""ShareGPT's roles, and OpenAI's older ones."""
_SWITCHES = ("weight", "train", "loss")
# Unicode keeps these characters for a program's own use: they are in no text.
_OPEN, _CLOSE, _MARK = "\ufdd0", "\ufdd1", "\ufdd2"


def from_json_text(name: str, value: Any) -> Any:
    """Tables often hold a list or an object as its JSON text."""
    return (
        (files.parse_json_value(value, f"`{name}`") if value.strip() else None)
        if isinstance(value, str)
        else value
    )


def read_tools(tools: Any, functions: Any = None) -> list[Any]:
    """With OpenAI's older `functions` as tools."""
    found: list[Any] = []
    for name, value in (("tools", tools), ("functions", functions)):
        items = from_json_text(name, value) or []
        items = [from_json_text(name, item) for item in (items if isinstance(items, list) else [items])]
        if not all(isinstance(item, Mapping) for item in items):
            raise InputError(f"`{name}` has to be a list of objects, not {value!r:.60}")
        found += items if name == "tools" else [{"type": "function", "function": item} for item in items]
    return found


def is_learned(message: Message) -> bool:
    """Whether a turn of the assistant is scored. A row can say that it is not."""
    return all(message.get(key, 1) for key in _SWITCHES)


def read_messages(value: Any) -> list[Message]:
    """A checked copy, in which every role is a usual one and every content is text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = from_json_text("messages", value)
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"expected a list of messages, found {value!r:.60}")
    messages = []
    for number, message in enumerate(value, start=1):
        with at(f"message {number}"):
            messages.append(_read_message(message))
    return messages


def _read_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not {"role", "from"} & message.keys():
        raise InputError(f"expected `role` and `content`, found {message!r:.60}")
    renamed = {} if "role" in message else {"from": "role", "value": "content"}
    message = {renamed.get(key, key): item for key, item in message.items() if item is not None}
    role = str(message.get("role")).strip().lower()
    if role == "function_call":
        role, message = "assistant", {**message, "content": "", "function_call": message.get("content")}
    if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
        raise InputError(f"unknown role {message.get('role')!r}; {suggest(role, _ROLES)}")
    if calls := read_tools(message.get("tool_calls"), message.pop("function_call", None)):
        message["tool_calls"] = calls
    for key in _SWITCHES:
        if message.get(key, 1) not in (0, 1):
            raise InputError(f"`{key}` is {message[key]!r:.60}; a turn is either learned, 1, or not, 0")
    content = message.get("content", message.get("refusal"))
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"`content` has to be text, not {content!r:.60}")
    return {**message, "role": role, "content": content}


def _with_parsed_arguments(message: Message, text: str) -> Message:
    """With each call's `arguments` as an object, unless they are JSON text that `text` shows as it is."""

    def parsed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": parsed(call["function"])}
        if not isinstance(arguments := call.get("arguments"), str):
            return call
        if text and arguments in text and json.dumps(arguments) not in text:
            return call
        return {**call, "arguments": from_json_text("arguments", arguments) or {}}

    return (
        {**message, "tool_calls": list(map(parsed, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}...{% endgeneration %}`, with which a template shows the assistant's part itself."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body, lineno=line)

    def enclose(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


@functools.cache
def today() -> datetime.date:
    """The day on which this process first asked, so that midnight changes no tokens."""
    return datetime.date.today()


def _write_date(date: Any, pattern: str) -> str:
    try:
        return datetime.datetime.fromisoformat(str(date or today())).strftime(pattern)
    except ValueError:
        raise InputError(f"the template option {DATE} is {date}; write it like 2025-01-31") from None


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
            self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
            """The names that the template reads."""
            self._template = environment.from_string(source, {**special_tokens, "raise_exception": _refuse})
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise InputError(f"the chat template is not valid Jinja ({error})") from None

    def prompt(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """The conversation, up to where the assistant's next answer begins. `variables` may have `tools`."""
        return self._text(self._fitted(messages, variables), variables, prompt=True)

    def render(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> tuple[str, list[Span]]:
        """The text, and the characters of each assistant turn: without its header, with its ending."""
        messages = self._fitted(messages, variables)
        marked = self._run(messages, variables, prompt=False)
        text = marked.replace(_OPEN, "").replace(_CLOSE, "")
        if _OPEN in marked:
            bounds = [found.start() - n for n, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))]
            return text, list(zip(bounds[::2], bounds[1::2], strict=False))
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._find_turn(text, messages, index, variables) for index in turns]

    def _fitted(self, messages: Sequence[Message], variables: Variables | None) -> Sequence[Message]:
        """Most templates want a call's arguments as an object, and a few as text."""
        if not any(message.get("tool_calls") for message in messages):
            return messages
        text = self._attempt(messages, variables)
        return [_with_parsed_arguments(message, text) for message in messages]

    def _find_turn(
        self, text: str, messages: Sequence[Message], index: int, variables: Variables | None
    ) -> Span:
        before = self._attempt(messages[:index], variables, prompt=True) if index else ""
        start = len(before) if before and text.startswith(before) else None
        if (
            start
            and (through := self._attempt(messages[: index + 1], variables))
            and text.startswith(through)
        ):
            return start, len(through)

        # Some templates write a turn differently once others follow it; Qwen's drop its reasoning. So the
        # whole conversation is written again with a mark for this turn, and what changes is the turn.
        for kept in (("role", "tool_calls"), ("role",)):
            stand_in = {key: item for key, item in messages[index].items() if key in kept} | {
                "content": _MARK
            }
            upto = [*messages[:index], stand_in]
            head, found, tail = self._attempt([*upto, *messages[index + 1 :]], variables).partition(_MARK)
            if found and text.endswith(tail):
                break
        else:
            raise InputError(
                f"message {index + 1} cannot be found in the chat template's output; "
                "enclose the assistant's part of the template in {% generation %} and {% endgeneration %}"
            )
        # A template may refuse a conversation that ends before its user has spoken.
        last = self._attempt(upto, variables) or self._text(
            [{"role": "user", "content": "a"}, stand_in], variables
        )
        if not tail.startswith(ending := last.partition(_MARK)[2]):
            # Its last part closes the conversation rather than the turn.
            ending = re.sub(r"[^>\s]*\Z", "", ending[: _shared_length(ending, tail)])
        changed = _shared_length(head, text)
        return changed if start is None else min(start, changed), len(text) - len(tail) + len(ending)

    def _attempt(
        self, messages: Sequence[Message], variables: Variables | None, *, prompt: bool = False
    ) -> str:
        """No text, if the template refuses these messages."""
        try:
            return self._text(messages, variables, prompt=prompt)
        except InputError:
            return ""

    def _text(self, messages: Sequence[Message], variables: Variables | None, *, prompt: bool = False) -> str:
        return self._run(messages, variables, prompt=prompt).replace(_OPEN, "").replace(_CLOSE, "")

    def _run(self, messages: Sequence[Message], variables: Variables | None, *, prompt: bool) -> str:
        given = {"tools": None, **(variables or {}), "messages": messages, "add_generation_prompt": prompt}
        given[NOW] = functools.partial(_write_date, given.get(DATE))
        try:
            return self._template.render(given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template stops on these messages: {error}") from None


def read_template_options(options: Sequence[str]) -> dict[str, Any]:
    """From texts such as `enable_thinking=false`."""
    found = {}
    for option in [options] if isinstance(options, str) else map(str, options):
        name, equals, value = map(str.strip, option.partition("="))
        if not (equals and name.isidentifier()):
            raise InputError(f"the template option {option!r} has to look like enable_thinking=false")
        found[name] = yamls.parse_yaml(value, f"the template option {name}")
    return found
