"""The tokenizer that mlx-lm makes of a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samebits.data.chat import Message
from samebits.errors import require
from samebits.targets.text_probes import TextRuntime, vendor_errors


class MlxTokenizer(TextRuntime):
    name = "mlx-lm"

    def __init__(self, folder: Path) -> None:
        utils = require("mlx_lm.utils", "mlx")
        with vendor_errors():
            ends = utils.load_config(folder).get("eos_token_id")
            self._tokenizer = utils.load_tokenizer(folder, {"trust_remote_code": False}, ends)
        self.ends = self._tokenizer.eos_token_ids
        self.variables = {"enable_thinking": self._tokenizer.has_thinking}

    @vendor_errors()
    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, verbose=False)

    @vendor_errors()
    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @vendor_errors()
    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)
