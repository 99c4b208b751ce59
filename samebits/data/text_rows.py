"""One row of a language model's data, in the layouts that data sets come in.

- A completion follows its prompt with nothing between them, so write the space yourself, as in `" Paris"`.
- A row with the columns of two layouts is read in the one that tells the answer apart. If the two disagree,
  it is a bad row.
- Token ids are `input_ids`, `ids` or a bare list. `labels`, `completion_mask`, `assistant_masks` and
  `loss_mask` say which are scored, and `attention_mask` removes padding.
- `system` becomes the first message. `tools`, `chat_template_kwargs`, `enable_thinking` and `documents` go to
  the chat template, and so does a turn's `reasoning_content`, `thinking` or `reasoning`.
- An assistant's turn with `weight: 0` is not scored. Images in messages are not read.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits.data.chat import from_json_text, read_messages, read_tools
from samebits.data.marks import Message
from samebits.errors import InputError, some

_IGNORED_LABEL = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_TURNS = ("messages", "conversations", "conversation")
LAYOUT_COLUMNS = {*_TURNS, "prompt", "completion", "text", "instruction", "output", "response"}


@dataclasses.dataclass(frozen=True)
class Tokens:
    ids: Any
    scored: np.ndarray | None = None
    answered: bool = False
    """True if the row carries an answer: assistant turns, a completion after a prompt, labels or a mask."""


@dataclasses.dataclass(frozen=True)
class Text:
    """`prompt` is given to the model, and `completion` is scored."""

    prompt: str
    completion: str


@dataclasses.dataclass(frozen=True)
class Conversation:
    """The assistant's turns in `completion` are scored. `variables` are for the chat template."""

    prompt: list[Message]
    completion: list[Message]
    variables: Mapping[str, Any]
    as_text: Text | None = None
    """What an instruction is read as for a model without a chat template."""


Row = Tokens | Text | Conversation


def read_row(value: Any) -> tuple[Row, list[str]]:
    """The row, and the names of the columns that it has no use for."""
    if isinstance(value, list):
        value = {"messages" if value and isinstance(value[0], dict) else "ids": value}
    if not isinstance(value, dict):
        raise InputError(f'expected an object such as {{"text": "..."}}, found {value!r:.60}')
    # Tables with several kinds of row are saved with null for the columns that a row lacks.
    row = {key.strip().lower(): item for key, item in value.items() if item is not None}
    return _take_row(row), list(row)


def _take_row(row: dict[str, Any]) -> Row:
    """This and the other functions that take something remove the columns that they use."""
    if "input_ids" in row or ("ids" in row and not row.keys() & {*_TURNS, "completion", "text"}):
        return _take_tokens(row)
    if layouts := _layouts_of(row):
        others = {name: dict(row) for name in layouts[1:]}
        taken = _take_layout(row, layouts[0])
        for name, columns in others.items():
            if not _repeats(_take_layout(columns, name), taken):
                raise InputError(
                    f"the row has both `{layouts[0]}` and `{name}`, and they say different things; "
                    "remove or rename the column that is not to be learned"
                )
        return taken
    found = f"has {some([f'`{key}`' for key in row])}" if row else "has no values"
    raise InputError(
        f"the row {found}; it needs `text`, `prompt` and `completion`, `messages`, `conversations`, "
        "`instruction` and `output`, or `input_ids`"
    )


def _layouts_of(row: Mapping[str, Any]) -> list[str]:
    """A column that stands for each layout that the row has. Those that tell the answer apart come first."""
    found = {key: key == "messages" or _is_list(row.get(key)) for key in _TURNS}
    found["completion"] = "prompt" in row
    found["instruction"] = bool(row.keys() & {"output", "response"})
    found["text"] = True
    present = [key for key, is_layout in found.items() if is_layout and key in row]
    # Tables also fill the columns that a row lacks with empty values.
    return [key for key in present if row[key] not in ("", [], "[]")] or present[-1:]


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _take_layout(row: dict[str, Any], name: str) -> Text | Conversation:
    if name == "text":
        return Text("", _take_string(row, "text"))
    if name == "completion":
        return _take_pair(row)
    if name == "instruction":
        return _take_instruction(row)
    messages = read_messages(row.pop(name))
    if messages[-1]["role"] != "assistant" and row.get("completion"):
        return _take_conversation(row, messages, _turn("assistant", row.pop("completion")))
    return _take_conversation(row, [], messages)


def _texts_of(row: Text | Conversation) -> list[str]:
    """The prompt and the completion, or the content of each message."""
    if isinstance(row, Text):
        return [row.prompt, row.completion]
    return [message["content"] for message in row.prompt + row.completion]


def _repeats(other: Text | Conversation, taken: Text | Conversation) -> bool:
    """Whether `other` is the same example in another form, or else only a copy of a part of it."""
    ours, theirs = ([" ".join(text.split()) for text in _texts_of(row)] for row in (taken, other))
    if any(theirs[-1] == text for text in ours):
        return True
    asked = _texts_of(taken)[-2:][0].strip().partition("\n")[0]
    return all(text in " ".join(theirs) for text in (" ".join(asked.split()), ours[-1]))


def _take_string(row: dict[str, Any], key: str) -> str:
    """No text, if the row lacks the column."""
    if not isinstance(text := row.pop(key, ""), str):
        raise InputError(f"`{key}` has to be text, not {text!r:.60}")
    return text


def _take_distinct(row: dict[str, Any], *keys: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (_take_string(row, key) for key in keys))))


def _turn(role: str, content: Any) -> list[Message]:
    return read_messages([{"role": role, "content": content}] if isinstance(content, str) else content)


def _take_pair(row: dict[str, Any]) -> Text | Conversation:
    if row["completion"] == "":
        raise InputError("`completion` is empty")
    if isinstance(row["prompt"], list) or row.get("system") or row.get("tools"):
        return _take_conversation(
            row, _turn("user", row.pop("prompt")), _turn("assistant", row.pop("completion"))
        )
    return Text(_take_string(row, "prompt"), _take_string(row, "completion"))


def _take_instruction(row: dict[str, Any]) -> Conversation:
    """Alpaca's and Dolly's layout, with LLaMA-Factory's `history` of earlier pairs."""
    request = "\n\n".join(
        filter(None, [_take_string(row, "instruction"), *_take_distinct(row, "input", "context")])
    )
    answer, *others = _take_distinct(row, "output", "response") or [""]
    if others:
        raise InputError("`output` and `response` differ; remove or rename the one that is not to be learned")
    if not answer:
        raise InputError("the answer to the `instruction` is empty")
    history = row.pop("history", [])
    if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
        raise InputError(f"`history` has to be a list of pairs of texts, not {history!r:.60}")
    turns = [
        turn for x, y in (*history, (request, answer)) for turn in _turn("user", x) + _turn("assistant", y)
    ]
    found = _take_conversation(row, [], turns)
    given = "".join(f"{turn['content']}\n\n" for turn in found.prompt + turns[:-1])
    return dataclasses.replace(found, as_text=Text(given, answer))


def _take_conversation(row: dict[str, Any], prompt: list[Message], completion: list[Message]) -> Conversation:
    if system := row.pop("system", None) or row.pop("system_prompt", None):
        first, given = (prompt + completion)[0], read_messages([{"role": "system", "content": system}])
        if first["role"] != "system":
            prompt = given + prompt
        elif first["content"] != given[0]["content"]:
            raise InputError("`system` differs from the system message; keep one of them")
    variables = from_json_text("chat_template_kwargs", row.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise InputError(f"`chat_template_kwargs` has to be an object, not {variables!r:.60}")
    variables = variables | {key: row.pop(key) for key in ("enable_thinking", "documents") if key in row}
    if tools := read_tools(row.pop("tools", None), row.pop("functions", None)):
        variables["tools"] = tools
    return Conversation(prompt, completion, variables)


def _take_tokens(row: dict[str, Any]) -> Tokens:
    listed = row.pop("input_ids" if "input_ids" in row else "ids")
    ids = _integers(listed, "the ids")
    answered = bool(row.keys() & {"labels", *_MASKS})
    labels = _integers(row.pop("labels"), "`labels`") if "labels" in row else ids
    masks = {
        key: _integers(row.pop(key), f"`{key}`") != 0 for key in ("attention_mask", *_MASKS) if key in row
    }
    for key, values in {"labels": labels, **masks}.items():
        if len(values) != len(ids):
            raise InputError(f"`{key}` has to be as long as the {len(ids)} ids")
    real = masks.pop("attention_mask", np.ones(len(ids), bool))
    scored = np.all([labels != _IGNORED_LABEL, *masks.values()], axis=0)
    if (labels != ids)[scored & real].any():
        raise InputError(f"each label has to be its own id, unshifted, or {_IGNORED_LABEL}")
    if not scored[real][1:].any():
        raise InputError("has nothing to predict; it needs a labelled token after its first")
    return Tokens(ids[real], scored[real], answered)


def _is_whole(item: Any) -> bool:
    """Data frames save whole numbers as `7.0`."""
    return type(item) in (int, float) and abs(item) < 1 << 62 and item == int(item)


def _integers(value: Any, name: str) -> np.ndarray:
    if isinstance(value, list) and "mask" in name:
        value = [int(item) if isinstance(item, bool) else item for item in value]
    if not isinstance(value, list) or not all(map(_is_whole, value)):
        raise InputError(f"{name} have to be a list of whole numbers, not {value!r:.60}")
    return np.array(value, np.int64)
