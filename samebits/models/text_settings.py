"""What a runtime needs of a language model besides its weights: tokenizer, chat templates and end tokens."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import jinja2
from tokenizers import Tokenizer, processors

from samebits.data.chat import Message
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.models import splitting
from samebits.models.assets import GENERATION, Assets
from samebits.models.base import Model

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
ANY_TOKENIZER = "PreTrainedTokenizerFast"
"""The class for which transformers takes `tokenizer.json` as it is."""
_CLASSES = {
    "gpt-2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen35": "Qwen3_5Tokenizer",
    splitting.METASPACE: "LlamaTokenizer",
}
"""For these classes, transformers replaces the splitting in `tokenizer.json` with their own."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "The height of the tide.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Its name."}},
                "required": ["port"],
            },
        },
    }
]
"""For sample conversations."""
_ANSWER = "Four metres"


class TextSettings:
    """The one source from which every target writes these. A checkpoint spreads them over several files."""

    def __init__(self, assets: Assets, vocab_size: int) -> None:
        self.assets, self.vocab_size = assets, vocab_size

    @classmethod
    def of(cls, model: Model) -> "TextSettings":
        return cls(model.assets, model.config.vocab_size)

    @property
    def has_tokenizer(self) -> bool:
        return TOKENIZER in self.assets

    @functools.cached_property
    def codec(self) -> TextCodec:
        return TextCodec(self.assets.tokenizer, self.assets)

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        return self.assets.json(GENERATION)

    def _listed(self, key: str, *places: dict[str, Any]) -> list[int]:
        values = (place.get(key) for place in places)
        ids = (id for value in values for id in (value if isinstance(value, list) else [value]))
        return [id for id in ids if isinstance(id, int) and 0 <= id < self.vocab_size]

    def _in_config(self, key: str) -> list[int]:
        config = self.assets.json("config.json")
        return self._listed(key, config, config.get("text_config") or {})

    def token_id(self, role: str) -> int | None:
        """The id for `bos`, `eos`, `unk` or `pad`: the tokenizer's, or else the one in `config.json`."""
        token = self.codec.special_tokens.get(f"{role}_token") if self.has_tokenizer else None
        if token is not None and (id := self.codec.tokenizer.token_to_id(token)) is not None:
            return id
        return next(iter(self._in_config(f"{role}_token_id")), None)

    @functools.cached_property
    def stated_ends(self) -> list[int]:
        """The ids at which transformers stops."""
        return self._listed("eos_token_id", self.generation) or self._in_config("eos_token_id")

    @functools.cached_property
    def ends(self) -> list[int]:
        """Every id at which generation has to stop, wherever the model's files name it."""
        ids = self.stated_ends
        if self.has_tokenizer:
            # Beside generation settings, config.json may have a library's default, which is an ordinary id.
            added = self.codec.tokenizer.get_added_tokens_decoder()
            ids = [*ids, *(id for id in self._in_config("eos_token_id") if id in added)]
            ids += [*(self.codec.ending or self._in_config("eos_token_id")[:1]), *self.turn_ends]
        return [id for id in dict.fromkeys(ids) if id < self.vocab_size]

    @functools.cached_property
    def turn_ends(self) -> list[int]:
        """The added tokens with which the chat templates end an assistant's turn."""
        return list(dict.fromkeys(self._turn_ends())) if self.has_tokenizer else []

    def _turn_ends(self) -> Iterator[int]:
        user, answer = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": _ANSWER}
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "tide", "arguments": {"port": "a"}},
        }
        calling: list[Message] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "4", "tool_call_id": call["id"]},
        ]
        for variables in ({}, {"tools": TOOLS}):
            for messages in ([user, answer], [user, answer, user, answer]):
                yield from self._closing_tokens(messages, variables)[:1]
        if any("tool_calls" in source for source in self.codec.templates.values()):
            last = self._closing_tokens([user, *calling, answer], {"tools": TOOLS})[-1:]
            # A token that closes the call alone, such as `</tool_call>`, is not a special one.
            yield from (id for id in last if self.codec.tokenizer.get_added_tokens_decoder()[id].special)

    def _closing_tokens(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        """The added tokens after the words of the assistant's first turn; the special ones, if it has any."""
        with contextlib.suppress(InputError):  # There may be no template, or none for such a conversation.
            text, spans = self.codec.chat_for(variables).render(messages, variables)
            for start, end in spans[:1]:
                ids, inside = self.codec.encode_spans(
                    text, [(max(start, text.find(_ANSWER, start, end)), end)]
                )
                added = self.codec.tokenizer.get_added_tokens_decoder()
                found = [id for id, kept in zip(ids, inside, strict=True) if kept and id in added]
                return [id for id in found if added[id].special] or found
        return []

    def _with_json(self, name: str, value: dict[str, Any]) -> "TextSettings":
        return TextSettings(
            self.assets.updated({name: json.dumps(value, indent=2).encode()}), self.vocab_size
        )

    def with_class(self, name: str, **more: Any) -> "TextSettings":
        """With this `tokenizer_class` and `more` beside it. Special tokens that were implied are named."""
        config = self.codec.special_tokens | self.assets.json(TOKENIZER_CONFIG)
        return self._with_json(TOKENIZER_CONFIG, config | {"tokenizer_class": name, **more})

    def with_tokenizer(self, tokenizer: Tokenizer) -> "TextSettings":
        """With another tokenizer of the same vocabulary, and without the settings that would override it."""
        overriding = ("added_tokens_decoder", "add_prefix_space", "add_bos_token", "add_eos_token", "legacy")
        config = {key: x for key, x in self.assets.json(TOKENIZER_CONFIG).items() if key not in overriding}
        config |= self.codec.special_tokens | {"tokenizer_class": ANY_TOKENIZER}
        kept = {name: data for name, data in self.assets.items() if name != "special_tokens_map.json"}
        assets = Assets(kept | {TOKENIZER: tokenizer.to_str().encode()})
        return TextSettings(assets, self.vocab_size)._with_json(TOKENIZER_CONFIG, config)

    def with_templates(self, templates: dict[str, str]) -> "TextSettings":
        """With these chat templates, by name, in place of its own."""
        contents = {name: data for name, data in self.assets.items() if not name.endswith(".jinja")}
        for name, source in templates.items():
            file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
            contents[f"{file}.jinja"] = source.encode()
        config = {key: x for key, x in self.assets.json(TOKENIZER_CONFIG).items() if key != "chat_template"}
        return TextSettings(Assets(contents), self.vocab_size)._with_json(TOKENIZER_CONFIG, config)

    def with_one_template(self) -> "TextSettings":
        """For a runtime that reads only the default template, which then turns to `tool_use` by itself."""
        templates = self.codec.templates
        if not templates.keys() - {"default"}:
            return self
        if (with_tools := templates.get("tool_use")) is None:
            return self.with_templates(templates)
        # Jinja drops a template's last line end, and the one after a tag.
        start = "{% if tools %}\n" + with_tools.removesuffix("\n") + "{% else %}\n"
        default = templates.get("default", with_tools)
        joined = default if default.startswith(start) else start + default.removesuffix("\n") + "{% endif %}"
        return self.with_templates(templates | {"default": joined})

    def with_plain_whitespace(self) -> "TextSettings":
        """For a runtime whose Jinja, unlike that of transformers, keeps the whitespace around a tag."""
        templates = {name: _with_plain_whitespace(source) for name, source in self.codec.templates.items()}
        return self if templates == self.codec.templates else self.with_templates(templates)

    def without_token_flags(self, *flags: str, **parts: Any) -> "TextSettings":
        """With these settings of every added token off, and with other `parts` in `tokenizer.json`."""
        data = json.loads(self.codec.tokenizer.to_str())
        tokens = [token | dict.fromkeys(flags, False) for token in data["added_tokens"]]
        return self.with_tokenizer(Tokenizer.from_str(json.dumps(data | {"added_tokens": tokens} | parts)))

    def for_prompts(self) -> "TextSettings":
        """With a tokenizer that neither pads nor cuts a text, and that puts no end token after it."""
        tokenizer, opening = self.codec.tokenizer, self.codec.opening
        stored = self.assets.json(TOKENIZER)
        is_plain = not stored.get("padding") and not stored.get("truncation")
        if is_plain and tokenizer.encode("a").ids == opening + self.codec.encode("a"):
            return self
        copy = Tokenizer.from_str(tokenizer.to_str())
        first = [(tokenizer.id_to_token(id), id) for id in opening]
        copy.post_processor = processors.TemplateProcessing(
            single=[*(token for token, _ in first), "$A"], special_tokens=first
        )
        return self.with_tokenizer(copy)

    def stated(self) -> "TextSettings":
        """With files from which transformers, and whatever follows it, takes these very settings."""
        named = str(self.assets.json(TOKENIZER_CONFIG).get("tokenizer_class")).removesuffix("Fast")
        fitting = _CLASSES.get(splitting.name_of(self.codec.tokenizer), ANY_TOKENIZER)
        settings = self.with_class(fitting) if named in _CLASSES.values() and named != fitting else self
        if self._listed("eos_token_id", self.generation) == self.ends:
            return settings
        # Where the file exists, transformers no longer takes these from config.json.
        ids = {key: id for key in ("bos_token_id", "pad_token_id") for id in self._in_config(key)[:1]}
        return settings._with_json(GENERATION, (self.generation or ids) | {"eos_token_id": self.ends})


def _with_plain_whitespace(source: str) -> str:
    """The template with its literal text in expressions, if any of that text depends on Jinja's trimming."""
    try:
        trimmed, kept = (
            list(jinja2.Environment(trim_blocks=trims, lstrip_blocks=trims).lex(source))
            for trims in (True, False)
        )
    except jinja2.TemplateSyntaxError:  # Whoever uses the template is told.
        return source
    if [text for _, kind, text in trimmed if kind == "data"] == [t for _, kind, t in kept if kind == "data"]:
        return source
    parts = []
    for _, kind, text in trimmed:
        if kind == "data":
            parts.append("{{ " + json.dumps(text, ensure_ascii=False) + " }}")
        elif not kind.startswith("raw_"):
            parts.append(text.rstrip() if kind.endswith("_end") else text)
    return "".join(parts)
