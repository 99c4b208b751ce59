"""The special tokens that start, steer and end a Whisper transcript."""

import dataclasses
import functools
import json
from collections.abc import Mapping

import numpy as np

from samebits.data.entries import Directions
from samebits.data.languages import language_code
from samebits.errors import InputError, suggest
from samebits.models.assets import GENERATION, Assets

_ENGLISH_ONLY_VOCAB = 51_864


@dataclasses.dataclass(frozen=True)
class Prompt:
    prefix: tuple[int, ...]
    """Start, then language and task if the model is multilingual, then "no timestamps"."""
    end: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]

    def banned(self, vocab: int, *, first: bool) -> np.ndarray:
        """`[vocab]`: true for tokens that decoding may not choose at the first step, or at a later one."""
        return np.isin(np.arange(vocab), self.suppressed + self.suppressed_first * first)

    def cut(self, tokens: list[int]) -> list[int]:
        """Without what follows the first end token."""
        start = len(self.prefix)
        return tokens[: tokens.index(self.end, start) + 1] if self.end in tokens[start:] else tokens


class PromptTokens:
    """From the checkpoint's generation settings, or from its tokenizer where those are silent."""

    def __init__(self, assets: Assets, vocab: int) -> None:
        self._assets, self._vocab = assets, vocab
        self._settings = settings = {**assets.json("config.json"), **assets.json(GENERATION)}
        special = {}
        if "tokenizer.json" in assets:
            special = {token.content: id for id, token in assets.tokenizer.get_added_tokens_decoder().items()}
        self.start = settings.get("decoder_start_token_id", special.get("<|startoftranscript|>"))
        end = settings.get("eos_token_id", special.get("<|endoftext|>"))
        self._end = end[0] if isinstance(end, list) else end
        self._no_timestamps = settings.get("no_timestamps_token_id", special.get("<|notimestamps|>"))
        languages = settings.get("lang_to_id") or {
            n: id for n, id in special.items() if len(n) <= 7 and n[2:-2].isalpha()
        }
        self._tasks = settings.get("task_to_id") or {
            n: special[f"<|{n}|>"] for n in ("transcribe", "translate") if f"<|{n}|>" in special
        }
        self.english_only = not settings.get("is_multilingual", vocab != _ENGLISH_ONLY_VOCAB)
        self.languages: dict[str, int] = {}
        """The id of each code. A model that takes no language has none."""
        if self._tasks and not self.english_only:
            self.languages = {name[2:-2]: id for name, id in languages.items()}

    @functools.cached_property
    def stated(self) -> Directions:
        """What the checkpoint says, by name or, as older ones do, by `forced_decoder_ids`."""
        if not self.languages:
            return Directions()
        # Released checkpoints leave the language open in their generation settings, and not in config.json.
        forced = {pair[-1] for pair in self._settings.get("forced_decoder_ids") or ()}
        language, task = (
            self._settings.get(key) or next((name for name, id in ids.items() if id in forced), None)
            for key, ids in (("language", self.languages), ("task", self._tasks))
        )
        return Directions(language and language_code(str(language)), task)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def prompt(self, directions: Directions) -> Prompt:
        if self.start is None or self._end is None:
            raise InputError(
                "the checkpoint does not say which tokens start and end a transcript; add its tokenizer.json"
            )
        language, task = directions.or_else(self.stated).or_else(Directions("en", "transcribe"))
        prefix = [self.start]
        if self.languages:
            prefix += [
                _choose("language", language_code(str(language)), self.languages),
                _choose("task", task, self._tasks),
            ]
        elif (language_code(str(language)), task) != ("en", "transcribe"):
            raise InputError("this checkpoint only transcribes English; leave out --language and --task")
        if self._no_timestamps is not None:
            prefix.append(self._no_timestamps)
        if (largest := max(*prefix, self._end)) >= self._vocab:
            raise InputError(f"the special token {largest} is beyond the model's {self._vocab} tokens")
        suppressed = (
            tuple(self._settings.get(key) or ()) for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        return Prompt(tuple(prefix), self._end, *suppressed)

    def assets_that_state(self, directions: Directions) -> Assets:
        """The model's files, with generation settings from which transformers takes these directions."""
        if not self.languages or (directions := directions.or_else(self.stated)) == self.stated:
            return self._assets
        settings = {
            "decoder_start_token_id": self.start,
            "eos_token_id": self._end,
            "no_timestamps_token_id": self._no_timestamps,
            "is_multilingual": True,
            "lang_to_id": {f"<|{code}|>": id for code, id in self.languages.items()},
            "task_to_id": self._tasks,
            **self._assets.json(GENERATION),
            "language": directions.language and f"<|{directions.language}|>",
            "task": directions.task or "transcribe",
            "forced_decoder_ids": None,
        }
        given = {key: value for key, value in settings.items() if value is not None}
        return self._assets.updated({GENERATION: json.dumps(given, indent=2).encode()})


prompt_tokens = functools.lru_cache(maxsize=16)(PromptTokens)


def _choose(what: str, name: str | None, ids: Mapping[str, int]) -> int:
    if name is None or name not in ids:
        raise InputError(f"the checkpoint has no {what} {name!r}; {suggest(str(name), ids)}")
    return ids[name]
