"""The special tokens that start, steer and end a Whisper transcript."""

import dataclasses
import functools

import numpy as np

from samebits.errors import InputError, suggest
from samebits.models.assets import Assets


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


@functools.lru_cache(maxsize=16)
def prompt_for(assets: Assets, language: str | None, task: str | None, vocab: int) -> Prompt:
    """From the checkpoint's generation settings, or from its tokenizer where those are silent."""
    settings = {**assets.json("config.json"), **assets.json("generation_config.json")}
    special = {}
    if "tokenizer.json" in assets:
        special = {token.content: id for id, token in assets.tokenizer.get_added_tokens_decoder().items()}
    start = settings.get("decoder_start_token_id", special.get("<|startoftranscript|>"))
    end = settings.get("eos_token_id", special.get("<|endoftext|>"))
    end = end[0] if isinstance(end, list) else end
    if start is None or end is None:
        raise InputError(
            "the checkpoint does not say which tokens start and end a transcript; add its tokenizer.json"
        )
    languages = settings.get("lang_to_id") or {
        n: id for n, id in special.items() if len(n) <= 7 and n[2:-2].isalpha()
    }
    tasks = settings.get("task_to_id") or {
        n: special[f"<|{n}|>"] for n in ("transcribe", "translate") if f"<|{n}|>" in special
    }
    prefix = [start]
    # The English-only checkpoints have 51,864 tokens, and take no language or task.
    if settings.get("is_multilingual", vocab != 51_864) and languages and tasks:
        codes = {name[2:-2]: id for name, id in languages.items()}
        prefix += [
            _choose("language", (language or "en").lower(), codes),
            _choose("task", task or "transcribe", tasks),
        ]
    elif language not in (None, "en") or task not in (None, "transcribe"):
        raise InputError("this checkpoint only transcribes English; leave out --language and --task")
    if (no_timestamps := settings.get("no_timestamps_token_id", special.get("<|notimestamps|>"))) is not None:
        prefix.append(no_timestamps)
    if max(*prefix, end) >= vocab:
        raise InputError(f"the special token {max(*prefix, end)} is beyond the model's {vocab} tokens")
    suppressed = (tuple(settings.get(key) or ()) for key in ("suppress_tokens", "begin_suppress_tokens"))
    return Prompt(tuple(prefix), end, *suppressed)


def _choose(what: str, name: str, ids: dict[str, int]) -> int:
    if name not in ids:
        raise InputError(f"the checkpoint has no {what} {name!r}; {suggest(name, ids)}")
    return ids[name]
