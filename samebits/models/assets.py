"""The small files that travel with a model."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from samebits import files
from samebits.errors import InputError

_log = logging.getLogger(__name__)

GENERATION = "generation_config.json"
NAMES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    GENERATION,
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
)
"""The files, as patterns of paths within a model's folder."""

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Assets(Mapping[str, bytes]):
    """Tokenizer and configuration files by name. Immutable and cheap to compare, so it can be static."""

    def __init__(self, contents: Mapping[str, bytes] | None = None) -> None:
        self._contents = dict(sorted((contents or {}).items()))
        self._digests = tuple((name, hashlib.sha256(data).digest()) for name, data in self._contents.items())

    @classmethod
    def read(cls, folder: Path) -> "Assets":
        """Damaged files are refused here, since an export would carry them on without opening them."""
        contents = {}
        for path in filter(Path.is_file, (path for name in NAMES for path in folder.glob(name))):
            if path.suffix == ".json":
                files.read_json(path)
            elif path.stat().st_size:  # A tokenizer may have no merges.
                files.check_file(path, files.MAX_JSON_BYTES)
            contents[path.relative_to(folder).as_posix()] = path.read_bytes()
        return cls(contents)

    def write(self, folder: Path) -> None:
        for name, data in self.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def updated(self, contents: Mapping[str, bytes]) -> "Assets":
        return Assets({**self, **contents})

    def with_tokenizer(self, contents: Mapping[str, bytes]) -> "Assets":
        """With another model's `of_tokenizer`, whose chat templates, if it has any, replace all of these.

        This one's own generation settings stay.
        """
        replaced = any(name.endswith(".jinja") for name in contents) or files.json_among(
            contents, "tokenizer_config.json"
        ).get("chat_template")
        kept = {name: data for name, data in self.items() if not (replaced and name.endswith(".jinja"))}
        return Assets({**kept, **contents, **{name: self[name] for name in self.keys() & {GENERATION}}})

    def of_tokenizer(self) -> dict[str, bytes]:
        """The files that another model can borrow: all but the configs of the model and its features."""
        own = ("config.json", "preprocessor_config.json", "processor_config.json")
        return {name: data for name, data in self.items() if name.removeprefix("video_") not in own}

    def sha256(self, name: str) -> str:
        return dict(self._digests)[name].hex()

    def json(self, name: str) -> dict[str, Any]:
        """The parsed file, or an empty dict if there is none."""
        return files.json_among(self, name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if "tokenizer.json" not in self:
            raise InputError(
                "the model has no tokenizer.json; name a checkpoint that has one with --tokenizer"
            )
        text = files.decode_text(self["tokenizer.json"], "tokenizer.json")
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"tokenizer.json: is not a tokenizer ({error})") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._add_listed_tokens(tokenizer)
        return tokenizer

    def _add_listed_tokens(self, tokenizer: Tokenizer) -> None:
        """transformers also takes added tokens from the tokenizer's other files, at the next free ids."""
        try:
            listed = {int(id): {"content": text} for text, id in self.json("added_tokens.json").items()}
            decoder = self.json("tokenizer_config.json").get("added_tokens_decoder") or {}
            listed |= {int(id): entry for id, entry in decoder.items()}
            tokens = {
                id: AddedToken(entry["content"], **{key: entry[key] for key in _TOKEN_FLAGS if key in entry})
                for id, entry in sorted(listed.items())
            }
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                "added_tokens_decoder in tokenizer_config.json, or added_tokens.json, is damaged"
            ) from None
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([token for token in tokens.values() if token.content not in added])

    def __getitem__(self, name: str) -> bytes:
        return self._contents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def __hash__(self) -> int:
        return hash(self._digests)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Assets) and self._digests == other._digests

    def __deepcopy__(self, memo: object) -> "Assets":
        return self

    def __repr__(self) -> str:
        return f"Assets({list(self)})"
