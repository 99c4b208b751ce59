"""A tokenizer as the two graphs that OpenVINO's pipelines run, and what the pipelines make of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import decoders

from samebits.data.chat import Message
from samebits.errors import InputError, require
from samebits.models.assets import GENERATION
from samebits.targets.openvino.runtime import save
from samebits.targets.text_probes import TextRuntime, vendor_errors

TOKENIZER, DETOKENIZER = "openvino_tokenizer.xml", "openvino_detokenizer.xml"


def write_graphs(out: Path) -> None:
    """Converts the tokenizer's files in `out` to OpenVINO's tokenizer and detokenizer."""
    transformers, converter = require("transformers", "openvino"), require("openvino_tokenizers", "openvino")
    try:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out, local_files_only=True)
        if isinstance(marks := tokenizer.backend_tokenizer.decoder, decoders.Metaspace):
            # The converter passes over this decoder, and would leave its marks in the text.
            steps = [decoders.Replace(marks.replacement, " "), decoders.Fuse(), decoders.Strip(" ", 1)]
            tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
        graphs = converter.convert_tokenizer(tokenizer, with_detokenizer=True)
    except OSError:
        raise
    except Exception as error:  # The converter raises many kinds for a tokenizer that it does not know.
        raise InputError(
            f"OpenVINO cannot convert the tokenizer, so its pipelines would not open the export ({error}); "
            "export to another target"
        ) from None
    for name, graph in zip((TOKENIZER, DETOKENIZER), graphs, strict=True):
        save(graph, out / name)


class PipelineTokenizer(TextRuntime):
    name = "OpenVINO GenAI"

    def __init__(self, folder: Path) -> None:
        genai = require("openvino_genai", "openvino")
        with vendor_errors():
            self._tokenizer = genai.Tokenizer(folder)
            path = folder / GENERATION
            config = genai.GenerationConfig(path) if path.exists() else genai.GenerationConfig()
            first = config.eos_token_id if config.eos_token_id >= 0 else self._tokenizer.get_eos_token_id()
        self.ends = {first, *config.stop_token_ids} - {-1}

    @vendor_errors()
    def encode(self, text: str, *, is_chat: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=not is_chat).input_ids.data[0].tolist()

    @vendor_errors()
    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        return self.encode(self._tokenizer.apply_chat_template(messages, True, tools=tools), is_chat=True)

    @vendor_errors()
    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)
