"""The special tokens that start, steer and end a Whisper transcript."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.typing import ArrayLike

from samebits.data.entries import Directions
from samebits.data.languages import language_code
from samebits.errors import InputError, suggest
from samebits.models.assets import GENERATION, Assets

_ENGLISH_ONLY_VOCAB = 51_864
TIME_STEP = 0.02
"""The seconds from one time token to the next."""


class Decoded(NamedTuple):
    """A greedy transcript of one window."""

    tokens: list[int]
    """With the prefix, and with the end token if it came."""
    log_probability: float
    """The mean over the tokens after the prefix."""
    no_speech: float
    """The probability of the token for a window without speech."""


@dataclasses.dataclass(frozen=True)
class Prompt:
    prefix: tuple[int, ...]
    """Start, then language and task if the model is multilingual, then "no timestamps" unless it is timed."""
    end: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    no_speech: int | None
    first_time: int | None = None
    """The token of 0.00 s, if the transcript is timed. Those of the later times follow it."""
    latest_start: int | None = None
    """How many steps of time may pass before the first segment."""

    def allowed(self, logits: Array, tokens: Array, index: Array) -> Array:
        """`logits: [batch, vocab]` for `tokens[:, index]`, with minus infinity for what may not come next.

        Times come first, then in pairs between segments, and never go back. One also has to come when all
        the times together are likelier than any other token.
        """
        ids, step = np.arange(logits.shape[1]), index - len(self.prefix)
        banned = np.isin(ids, self.suppressed) | (np.isin(ids, self.suppressed_first) & (step == 0))
        if self.first_time is None:
            return jnp.where(banned, -jnp.inf, logits)
        is_time, places = ids >= self.first_time, jnp.arange(tokens.shape[1])
        times = jnp.where((tokens >= self.first_time) & (places < index), tokens, 0)
        after_time, after_two = times[:, index - 1, None] > 0, (times[:, index - 2, None] > 0) | (step < 2)
        has_ended = after_time & ~after_two
        too_late = ids > self.first_time + (len(ids) if self.latest_start is None else self.latest_start)
        banned |= (ids == self.first_time - 1) | ((step == 0) & (~is_time | too_late))
        banned |= (after_time & after_two & is_time) | (has_ended & (ids < self.end))
        banned |= is_time & (ids < times.max(1, keepdims=True) + ~has_ended)
        logits = jnp.where(banned, -jnp.inf, logits)
        others, later = jnp.split(logits, [self.first_time], axis=1)
        return jnp.where((jax.nn.logsumexp(later, 1) > others.max(1))[:, None] & ~is_time, -jnp.inf, logits)

    def begin(self, prefixes: ArrayLike, limit: int) -> "Search":
        batch, first = np.shape(prefixes)
        tokens = jnp.full((batch, limit), self.end, jnp.int32).at[:, :first].set(prefixes)
        return Search(jnp.int32(first), tokens, jnp.zeros(batch, bool), jnp.zeros(batch))

    @functools.partial(jax.jit, static_argnums=0)
    def advance(self, search: "Search", logits: Array) -> "Search":
        """Adds the best token to each row that has not ended."""
        scores = self.allowed(logits, search.tokens, search.place)
        best = jnp.where(search.ended, self.end, scores.argmax(1))
        total = search.total + jnp.where(search.ended, 0, scores.max(1) - jax.nn.logsumexp(scores, 1))
        return Search(search.place + 1, search.tokens.at[:, search.place].set(best), best == self.end, total)

    def results(self, search: "Search", after_start: ArrayLike) -> list[Decoded]:
        """`after_start: [batch, vocab]` has the logits that follow the start token."""
        found, start = [], len(self.prefix)
        shares = scipy.special.softmax(np.asarray(after_start), axis=1)
        for row, total, share in zip(
            np.asarray(search.tokens).tolist(), search.total.tolist(), shares, strict=True
        ):
            tokens = row[: row.index(self.end, start) + 1] if self.end in row[start:] else row
            silent = 0.0 if self.no_speech is None else float(share[self.no_speech])
            found.append(Decoded(tokens, total / max(len(tokens) - start, 1), silent))
        return found


class Search(NamedTuple):
    """Greedy decoding under way. `tokens: [batch, limit]` has end tokens from `place` on."""

    place: Array
    tokens: Array
    ended: Array
    total: Array
    """Each row's log-probability so far."""

    @property
    def goes_on(self) -> Array:
        return (self.place < self.tokens.shape[1]) & ~self.ended.all()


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
        self.no_timestamps: Any = settings.get("no_timestamps_token_id", special.get("<|notimestamps|>"))
        self.previous = settings.get("prev_sot_token_id", special.get("<|startofprev|>"))
        self.no_speech = special.get("<|nospeech|>", special.get("<|nocaptions|>"))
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
    def prompt(self, directions: Directions, timed: bool = False) -> Prompt:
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
        if self.no_timestamps is not None and not timed:
            prefix.append(self.no_timestamps)
        if (largest := max(*prefix, self._end)) >= self._vocab:
            raise InputError(f"the special token {largest} is beyond the model's {self._vocab} tokens")
        always, first = (tuple(self._settings.get(f"{x}suppress_tokens") or ()) for x in ("", "begin_"))
        prompt = Prompt(tuple(prefix), self._end, always, first, self.no_speech)
        if not timed:
            return prompt
        latest = self._settings.get("max_initial_timestamp_index")
        return dataclasses.replace(prompt, first_time=self.no_timestamps + 1, latest_start=latest)

    def assets_that_state(self, directions: Directions) -> Assets:
        """The model's files, with generation settings from which transformers takes these directions."""
        if not self.languages or (directions := directions.or_else(self.stated)) == self.stated:
            return self._assets
        settings = {
            "decoder_start_token_id": self.start,
            "eos_token_id": self._end,
            "no_timestamps_token_id": self.no_timestamps,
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
