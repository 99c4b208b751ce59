"""Conversations through a chat template, and the parts of the result that the assistant says.

A template gets the variables that transformers provides. It runs in Jinja's sandbox, which limits neither
time nor memory. If it asks for the date, it gets today's, or that of `--template-options date=2025-01-31`. Of
a tokenizer's named templates, a row with tools takes `tool_use`, and any other takes `default`.

Some templates, such as Qwen3's, drop the reasoning of all but the last turn. To learn an earlier turn's
reasoning, add a row that ends with it. A template that puts nothing after the last answer, such as GLM's,
does not teach the model to stop there.
"""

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
from samebits.data.marks import REASONING, Message
from samebits.data.turns import Span, Turns, late_ending
from samebits.errors import InputError, at, suggest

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
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


def from_json_text(name: str, value: Any) -> Any:
    """Parses a list or an object that a table holds as its JSON text."""
    return (
        (files.parse_json_value(value, f"`{name}`") if value.strip() else None)
        if isinstance(value, str)
        else value
    )


def read_tools(tools: Any, functions: Any = None) -> list[Any]:
    """Reads a conversation's tools. OpenAI's older `functions` count as tools."""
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
    if content == "":
        content = message.get("refusal", "")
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


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which chat models have not seen."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _with_reasoning(message: Message) -> Message:
    """With its reasoning under the two names that templates read, as transformers gives it."""
    found = next((message[key] for key in REASONING if key in message), None)
    return message if found is None else {"thinking": found, **message, "reasoning_content": found}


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
        self,
        messages: Sequence[Message],
        variables: Variables | None = None,
        learned: Sequence[int] | None = None,
        forgets: Callable[[], None] = lambda: None,
    ) -> tuple[str, list[Span]]:
        """The text, and the characters of assistant turns: without their headers, with their endings.

        `learned` are the indices of those turns, by default of all. One that is not written whole is refused,
        except that `forgets` is called if the template drops reasoning only because other turns follow.
        """
        messages = self._fitted(messages, variables)
        text, blocks = self.with_blocks(messages, variables)
        every = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        learned = every if learned is None else learned
        turns = Turns(functools.partial(self.attempt, variables=variables), messages, text, learned)
        if turns.check_written():
            forgets()
        if not blocks:
            return text, [
                (start, self._past_late_ending(text, end)) for start, end in map(turns.span, learned)
            ]
        if len(learned) < len(every):
            if len(blocks) != len(every):
                raise InputError(
                    "only some turns are learned, and the chat template does not mark each turn once"
                )
            blocks = [block for index, block in zip(every, blocks, strict=True) if index in learned]
        for index in learned:
            turns.check_inside(index, blocks)
        return text, blocks

    @functools.cached_property
    def _late_ending(self) -> str:
        return late_ending(functools.partial(self.attempt, variables=None))

    def _past_late_ending(self, text: str, end: int) -> int:
        return end + len(self._late_ending) * text.startswith(self._late_ending, end)

    def with_blocks(self, messages: Sequence[Message], variables: Variables | None) -> tuple[str, list[Span]]:
        """The text, and the characters of each `{% generation %}` block."""
        marked = self._run(messages, variables, prompt=False)
        bounds = [found.start() - n for n, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))]
        text = marked.replace(_OPEN, "").replace(_CLOSE, "")
        return text, list(zip(bounds[::2], bounds[1::2], strict=False))

    def _fitted(self, messages: Sequence[Message], variables: Variables | None) -> Sequence[Message]:
        return self.with_arguments(list(map(_with_reasoning, messages)), variables)

    def with_arguments(self, messages: Sequence[Message], variables: Variables | None) -> Sequence[Message]:
        """Most templates want a call's arguments as an object, and a few as text."""
        if not any(message.get("tool_calls") for message in messages):
            return messages
        text = self.attempt(messages, variables)
        return [_with_parsed_arguments(message, text) for message in messages]

    def attempt(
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
        now = functools.partial(_write_date, (variables or {}).get(DATE))
        given = {"tools": None, "documents": None, NOW: now, **(variables or {})}
        given |= {"messages": messages, "add_generation_prompt": prompt}
        try:
            return self._template.render(given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template stops on these messages: {error}") from None


def read_template_options(options: Sequence[str]) -> dict[str, Any]:
    """Parses template variables from texts such as `enable_thinking=false`."""
    found = {}
    for option in [options] if isinstance(options, str) else map(str, options):
        name, equals, value = map(str.strip, option.partition("="))
        if not (equals and name.isidentifier()):
            raise InputError(f"the template option {option!r} has to look like enable_thinking=false")
        found[name] = yamls.parse_yaml(value, f"the template option {name}")
    return found
