"""The tokenizer files that onnxruntime-genai needs, and what it makes of them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samebits.data.chat import Message
from samebits.errors import require
from samebits.models import splitting
from samebits.models.text_settings import ANY_TOKENIZER, TextSettings
from samebits.targets.text_probes import TextRuntime, vendor_errors

_SPACE = "▁"
_KEEP_TOOLS = "{# onnxruntime-genai rewrites the tools unless a template has tool.function. #}{{ '' }}"
_SPACE_BEFORE_EACH_PART = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ],
}


def genai_settings(settings: TextSettings) -> TextSettings:
    """Rewrites a model's text settings so that onnxruntime-genai accepts them.

    It refuses a `tokenizer_class` that it does not know, such as Qwen3.5's.
    """
    # It takes the beginning token from tokenizer_config.json alone.
    codec = settings.codec
    first = {"bos_token": codec.tokenizer.id_to_token(codec.opening[0])} if codec.opening else {}
    settings = settings.for_prompts().with_one_template().with_plain_whitespace().stated()
    templates = settings.codec.templates
    if "tools" in (source := templates.get("default", "")) and "tool.function" not in source:
        settings = settings.with_templates(templates | {"default": _KEEP_TOOLS + source})
    return settings.with_class(ANY_TOKENIZER, **first, add_bos_token=bool(first), add_eos_token=False)


def genai_tokenizer(settings: TextSettings) -> TextSettings:
    """Settings that give the client's ids."""
    flags = "lstrip", "single_word", "normalized"
    if splitting.name_of(settings.codec.tokenizer) != splitting.METASPACE:
        return settings.without_token_flags(*flags)
    return settings.without_token_flags(*flags, normalizer=_SPACE_BEFORE_EACH_PART, pre_tokenizer=None)


class GenAiTokenizer(TextRuntime):
    name = "onnxruntime-genai"

    def __init__(self, folder: Path) -> None:
        genai = require("onnxruntime_genai", "onnx-genai")
        with vendor_errors():
            self._tokenizer = genai.Tokenizer(str(folder))
        self.ends = set(self._tokenizer.eos_token_ids.tolist())

    @vendor_errors()
    def encode(self, text: str, *, is_chat: bool = False) -> list[int]:
        self._tokenizer.update_options(add_special_tokens=json.dumps(not is_chat))
        return self._tokenizer.encode(text).tolist()

    @vendor_errors()
    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        more = {"tools": json.dumps(tools)} if tools else {}
        return self.encode(self._tokenizer.apply_chat_template(json.dumps(messages), **more), is_chat=True)

    @vendor_errors()
    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)
