"""Sending texts and chats through a runtime's own template and tokenizer, to compare with training."""

import abc
import contextlib
import itertools
import types
import unicodedata
from collections.abc import Iterator, Sequence, Set
from typing import Any

from samebits.data.chat import Message, Variables
from samebits.errors import InputError, RunError
from samebits.models.splitting import PROBE
from samebits.models.text_settings import TOOLS, TextSettings

_SHOWN = 4
"""The tokens that a message shows, from the first that differs."""


class TextRuntime(abc.ABC):
    """The part of a runtime that turns text into ids. Where the runtime fails, it raises `RunError`."""

    name: str
    ends: Set[int]
    """The ids at which it stops."""
    own_ends: Set[int] = frozenset()
    """Those of `ends` that it adds to every model's, whatever the export says."""
    variables: Variables = types.MappingProxyType({})
    """What it tells a chat template of its own accord."""
    opens_chats = False
    """Whether it puts the beginning token in front of a conversation that the template starts without it."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a plain prompt."""

    @abc.abstractmethod
    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        """The ids of a conversation, up to where the assistant's next answer begins."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str: ...


@contextlib.contextmanager
def vendor_errors() -> Iterator[None]:
    """Vendors' tokenizers raise errors of any kind. This makes each a `RunError`."""
    try:
        yield
    except Exception as error:
        raise RunError(" ".join(str(error).split())[-300:]) from None


class Files(TextRuntime):
    """For a runtime that takes ids: its app gets them from the tokenizer's files, as training does."""

    name = "the export's tokenizer"

    def __init__(self, settings: TextSettings) -> None:
        self._codec, self.ends = settings.codec, set(settings.stated_ends)

    def encode(self, text: str) -> list[int]:
        return self._codec.opening + self._codec.encode(text)

    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        variables = {**self.variables, "tools": tools}
        return self._codec.encode(self._codec.chat_for(variables).prompt(messages, variables))

    def decode(self, ids: list[int]) -> str:
        return self._codec.tokenizer.decode(ids)


def vocabulary_fault(runtime: TextRuntime, settings: TextSettings) -> str | None:
    """As `text_fault`, with the whole vocabulary too, and in both directions."""
    words = _words(settings)
    return text_fault(runtime, settings, "a " + "\n".join(words)) or decoding_fault(runtime, settings, words)


def decoding_fault(runtime: TextRuntime, settings: TextSettings, words: Sequence[str] = ()) -> str | None:
    """How the runtime's text for ids differs from the model's. Punctuation is left out: some tidy it."""
    letters = (word for word in words or _words(settings) if word.strip().isalnum())
    ids = settings.codec.encode("a " + "\n".join(letters))
    try:
        found, expected = runtime.decode(ids).split(), settings.codec.tokenizer.decode(ids).split()
    except RunError as error:
        return f"fails on ids: {error}"
    pairs = itertools.zip_longest(found, expected, fillvalue="")
    return next((f"writes {a[:40]!r} for the ids of {b[:40]!r}" for a, b in pairs if a != b), None)


def text_fault(runtime: TextRuntime, settings: TextSettings, *more: str) -> str | None:
    """How the runtime's ids for plain texts differ from training's, or None if they do not."""
    training = Files(settings)
    # Plain text has a beginning or an end token only at its edges. Conversations try those in the middle.
    edges = {settings.codec.special_tokens.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")}
    tokens = [token for token in _added_tokens(settings) if token not in edges]
    last = "".join(token for token in _added_tokens(settings) if token in edges)
    for text in (PROBE + "ﬁ²", _in_context(tokens) + last, *more):
        try:
            found = runtime.encode(text)
        except (InputError, RunError) as error:
            return f"fails on a text: {error}"
        if fault := _difference(found, training.encode(text), settings):
            return fault
    return None


def chat_fault(runtime: TextRuntime, settings: TextSettings) -> str | None:
    """How the runtime's ids for conversations differ from training's, or None if they do not."""
    training = Files(settings)
    training.variables = runtime.variables
    first = missing_opening(settings) if runtime.opens_chats else []
    for messages, tools in _conversations(settings):
        try:
            expected = first + training.encode_chat(messages, tools)
        except InputError:  # Templates refuse roles that they do not know.
            continue
        try:
            found = runtime.encode_chat(messages, tools)
        except (InputError, RunError) as error:
            return f"fails on a conversation: {error}"
        if fault := _difference(found, expected, settings):
            return fault + " in a conversation with tools" * bool(tools)
    return None


def missing_opening(settings: TextSettings) -> list[int]:
    """The ids with which plain text begins, if a conversation does not begin with them."""
    opening = settings.codec.opening
    try:
        ids = Files(settings).encode_chat([{"role": "user", "content": "Tide?"}], None)
    except InputError:
        return []
    return [] if ids[: len(opening)] == opening else opening


def _conversations(settings: TextSettings) -> Iterator[tuple[list[Message], list[Any] | None]]:
    def turns(*texts: str) -> list[Message]:
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    yield turns("Tide?"), None
    yield [{"role": "system", "content": "Be brief."}, *turns("Tide?", "High.", PROBE.strip())], None
    yield turns("Tide?", "High.", _in_context(_added_tokens(settings))), None
    templates = settings.codec.templates
    if "tool_use" in templates or "tools" in templates.get("default", ""):
        yield turns("Tide?"), TOOLS


def _added_tokens(settings: TextSettings) -> list[str]:
    return [token.content for _, token in sorted(settings.codec.tokenizer.get_added_tokens_decoder().items())]


def _in_context(tokens: Sequence[str]) -> str:
    """Each between spaces and inside a word, which brings out an added token's own settings."""
    return "".join(f"a {token} b{token}c\n" for token in tokens) + "d"


def _words(settings: TextSettings) -> list[str]:
    """Each token as text. Rare characters are left out, since runtimes' Unicode tables differ."""
    tokenizer = settings.codec.tokenizer
    ids = sorted(set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys())
    # Decoders drop the space that starts a text, so each token follows a letter.
    start = settings.codec.encode("a")
    words = (word[1:] for word in tokenizer.decode_batch([[*start, id] for id in ids]))
    return [word for word in words if all(map(_is_settled, word))]


def _is_settled(character: str) -> bool:
    category = unicodedata.category(character)
    return character in " \t\n" or (
        category[0] not in "CMZ"
        and character != "\ufffd"
        and category == unicodedata.ucd_3_2_0.category(character)
        and unicodedata.is_normalized("NFC", character)
    )


def _difference(found: list[int], expected: list[int], settings: TextSettings) -> str | None:
    if found == expected:
        return None
    at = next(n for n, pair in enumerate(itertools.zip_longest(found, expected)) if pair[0] != pair[1])
    ours, theirs = (token_names(settings, ids[at : at + _SHOWN]) for ids in (expected, found))
    place = f"after {token_names(settings, expected[max(at - 2, 0) : at])}" if at else "at the start"
    return f"gives the tokens {theirs} {place}, where training has {ours}"


def token_names(settings: TextSettings, ids: Sequence[int]) -> str:
    return str([settings.codec.tokenizer.id_to_token(id) or id for id in ids if id >= 0])
