"""A model's tokenizer with its special tokens and chat template, and the training of a new one."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer, decoders, models, pre_tokenizers, trainers

from samebits import files
from samebits.data.chat import CHATML, NOW, ChatTemplate, Variables
from samebits.data.turns import Span
from samebits.errors import InputError, some

_END_OF_TEXT, _TURN_START, _TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_BLOCK = 1 << 18
_LEAD = 256
_MARGIN = 1024
"""How far, in characters, other text is taken to be able to change a token."""


class TextCodec:
    """A tokenizer with its special tokens and chat templates.

    `assets` has the contents of the tokenizer's other files, by name.
    """

    def __init__(self, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        self.tokenizer, self._assets = tokenizer, assets

    def _json(self, name: str) -> dict[str, Any]:
        return files.json_among(self._assets, name)

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return max(self.tokenizer.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        settings = {**self._json("special_tokens_map.json"), **self._json("tokenizer_config.json")}
        named = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
        found = {
            key: token for key, token in named.items() if key.endswith("_token") and isinstance(token, str)
        }
        for usual in (_END_OF_TEXT, "</s>", "<eos>"):
            if self.tokenizer.token_to_id(usual) is not None:
                found.setdefault("eos_token", usual)
        return found

    @functools.cached_property
    def opening(self) -> list[int]:
        """The ids that the tokenizer puts in front of every text."""
        probe = self.tokenizer.encode("a")
        return probe.ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))]

    @functools.cached_property
    def ending(self) -> list[int]:
        """The id that ends a document, if there is one."""
        found = self.tokenizer.token_to_id(self.special_tokens.get("eos_token", _END_OF_TEXT))
        return [] if found is None else [found]

    @functools.cached_property
    def _added(self) -> set[int]:
        return set(self.tokenizer.get_added_tokens_decoder())

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        """The source of each chat template, by name. A tokenizer's only template is called `default`."""
        return chat_templates(self._assets)

    @property
    def template(self) -> str | None:
        """The source of the default chat template."""
        return self.templates.get("default")

    @functools.cached_property
    def reads_date(self) -> bool:
        """Whether a chat template asks for today's date, which the template option `date` fixes."""
        return any(NOW in source for source in self.templates.values())

    @functools.cached_property
    def chats(self) -> dict[str, ChatTemplate]:
        """The templates that a conversation may go through."""
        used = self.templates.keys() & {"default", "tool_use"}
        if not used:
            found = f" called `default`, only {some(list(self.templates))}" if self.templates else ""
            raise InputError(
                f"the tokenizer has no chat template{found}; give --tokenizer a folder with tokenizer.json "
                "and chat_template.jinja, or use `prompt` and `completion` texts"
            )
        return {name: ChatTemplate(self.templates[name], self.special_tokens) for name in used}

    def chat_for(self, variables: Variables) -> ChatTemplate:
        """As transformers chooses: `tool_use` if there are tools and such a template, or else `default`."""
        if variables.get("tools") is not None and "tool_use" in self.chats:
            return self.chats["tool_use"]
        if "default" not in self.chats:
            raise InputError("there are no `tools`, and the tokenizer has no chat template called `default`")
        return self.chats["default"]

    @property
    def chat(self) -> ChatTemplate:
        return self.chat_for({})

    def encode_document(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """The ids of the joined blocks, in parts, after `opening` unless the text spells that out itself."""
        parts = self.encode_stream(blocks)
        first: list[int] = []
        while len(first) < len(self.opening) and (part := next(parts, None)) is not None:
            first += part
        yield first if first[: len(self.opening)] == self.opening else self.opening + first
        yield from parts

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a text that the model starts on: with `opening`, once."""
        return [i for ids in self.encode_document(_blocks(text)) for i in ids]

    def encode_after(self, prompt: str, text: str) -> list[int]:
        """The ids of `text` where it goes on from `prompt`, with nothing between them.

        Many tokenizers put a space before a text, and after an added token. So `text` is encoded behind other
        text whose tokens it leaves as they are: the end of the prompt or, if they would merge, one character.
        """
        for lead in (prompt[-_LEAD:], "\n", "0", "."):
            if (known := self.encode(lead)) and known[-1] not in self._added:
                ids = self.encode(lead + text)
                if ids[: len(known)] == known:
                    return ids[len(known) :]
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        """Without `opening` and `ending`."""
        return [i for ids in self.encode_stream(_blocks(text)) for i in ids]

    def encode_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], np.ndarray]:
        """The ids, and whether each has a character in one of the spans."""
        ids, starts, ends = np.concatenate(list(self._encode_parts(_blocks(text)))).T
        inside = np.zeros(len(starts), bool)
        for start, end in spans:
            inside |= (ends > start) & (starts < end)
        return ids.tolist(), inside

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """The ids of the joined blocks, in parts."""
        return (part[:, 0].tolist() for part in self._encode_parts(blocks))

    def _encode_parts(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """Each token's id, start and end.

        The tokenizer needs 200 bytes for each character, so it gets a block at a time, with a margin of text.
        """
        text, done, dropped = "", -1, 0
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            text += block or ""
            if (cut := math.inf if following is None else len(text) - _MARGIN) > max(done, 0):
                encoding = self._encode(text)
                offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
                tokens, ends = (
                    np.column_stack([np.array(encoding.ids, np.int64), offsets + dropped]),
                    offsets[:, 1],
                )
                yield tokens[(ends > done) & (ends <= cut)]
                if following is not None:
                    # The margin begins where a token does, so that a run of one character is cut as before.
                    keep = int(ends[ends <= cut - _MARGIN].max(initial=0))
                    text, done, dropped = text[keep:], int(cut) - keep, dropped + keep

    def _encode(self, text: str) -> Encoding:
        try:
            return self.tokenizer.encode(text, add_special_tokens=False)
        except TypeError:
            raise InputError("the text has half of a surrogate pair, so it is not valid Unicode") from None
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"the tokenizer cannot encode the text ({error})") from None


def chat_templates(assets: Mapping[str, bytes]) -> dict[str, str]:
    """Each chat template's source by name. As in transformers, files of templates replace the config's."""
    found = {
        "default" if name == "chat_template.jinja" else PurePosixPath(name).stem: files.decode_text(
            data, name
        )
        for name, data in assets.items()
        if name.endswith(".jinja")
    }
    listed = found or files.json_among(assets, "tokenizer_config.json").get("chat_template")
    if isinstance(listed, list):
        listed = {str(item.get("name")): item.get("template") for item in listed if isinstance(item, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _blocks(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK] for start in range(0, len(text) or 1, _BLOCK))


def train_tokenizer(texts: Iterable[str], vocab_size: int, *, chat: bool) -> dict[str, bytes]:
    """The files of a byte-level BPE with up to `vocab_size` entries; with `chat`, also a ChatML template."""
    special = [_END_OF_TEXT, _TURN_START, _TURN_END] if chat else [_END_OF_TEXT]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (least := len(alphabet) + len(special)):
        raise InputError(f"vocab_size is {vocab_size}; a new tokenizer needs at least {least}, for all bytes")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_OF_TEXT}
    contents = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
    if chat:
        contents["chat_template.jinja"] = CHATML
    return {name: text.encode() for name, text in contents.items()}
