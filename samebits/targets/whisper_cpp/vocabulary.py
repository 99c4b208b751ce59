"""A Whisper's tokenizer as whisper.cpp's list of byte strings, and back.

The file does not list the symbols that OpenAI's decoder suppresses. So in JAX, a model that was read from one
suppresses only the special tokens.
"""

import itertools
import json
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from samebits.errors import InputError
from samebits.models.assets import GENERATION, Assets
from samebits.models.whisper import Whisper
from samebits.models.whisper_prompt import TIME_STEP
from samebits.targets.whisper_cpp.container import Sizes

_LANGUAGES = """
en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi fi vi he uk el ms cs ro da hu ta no th ur hr bg lt la mi
ml cy sk te fa lv bn sr az sl kn et mk br eu is hy ne mn bs kk sq sw gl mr pa si km sn yo so af oc ka be tg sd
gu am yi lo uz fo ht ps tk nn mt sa lb my bo tl mg as tt haw ln ha ba jw su yue
""".split()  # noqa: SIM905
"""In the order of their tokens."""
_ORDINARY = {51_864: 50_256, 51_865: 50_257, 51_866: 50_257}
"""By the size of the vocabulary: the English-only models', the multilingual ones', and large-v3's."""
_AFTER_LANGUAGES = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
_TIMES = 1501

_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_CHARACTERS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + n) for n, byte in enumerate(_HIDDEN)}
"""How a byte-level tokenizer spells each byte."""


def _special(size: int) -> dict[str, int]:
    """The tokens between the ordinary ones and the times, as whisper.cpp infers them from the size."""
    if size not in _ORDINARY:
        raise InputError(
            f"the vocabulary has {size:,} tokens, and whisper.cpp finds the special ones only among "
            f"{', '.join(f'{known:,}' for known in _ORDINARY)}; use a model without added tokens"
        )
    count = size - _ORDINARY[size] - 2 - len(_AFTER_LANGUAGES) - _TIMES
    names = "endoftext", "startoftranscript", *_LANGUAGES[:count], *_AFTER_LANGUAGES
    return dict(zip(names, itertools.count(_ORDINARY[size])))


def check_special_tokens(model: Whisper) -> None:
    theirs, special = _special(model.config.vocab_size), model.special
    ours = {"endoftext": model.prompt().end, "startoftranscript": special.start, **special.languages}
    for name, id in (ours | {"notimestamps": special.no_timestamps}).items():
        if theirs.get(name) != id:
            raise InputError(f"whisper.cpp has <|{name}|> at {theirs.get(name)}, and the model at {id}")


def tokens_of(model: Whisper) -> list[bytes]:
    check_special_tokens(model)
    tokenizer, to_byte = model.assets.tokenizer, {text: byte for byte, text in _CHARACTERS.items()}
    texts = [tokenizer.id_to_token(id) for id in range(_ORDINARY[model.config.vocab_size])]
    if not isinstance(tokenizer.decoder, decoders.ByteLevel) or not set(texts).isdisjoint([None]):
        raise InputError(
            f"whisper.cpp needs a byte-level tokenizer of {len(texts):,} tokens, as Whisper's is"
        )
    return [bytes(map(to_byte.__getitem__, str(text))) for text in texts]


def assets_of(sizes: Sizes, tokens: Sequence[bytes]) -> Assets:
    """The tokenizer and the settings that transformers would have, as far as a file tells them."""
    special = _special(sizes.vocabulary)
    if len(tokens) < (count := special["endoftext"]):
        raise InputError(f"has {len(tokens):,} tokens of text, where it needs {count:,}")
    ids = {"".join(map(_CHARACTERS.__getitem__, token)): id for id, token in enumerate(tokens[:count])}
    if len(ids) < count:
        raise InputError("is damaged: its vocabulary has a token twice")
    tokenizer = Tokenizer(models.BPE(ids, list(_merges(ids))))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    tokenizer.add_tokens([f"<|{step * TIME_STEP:.2f}|>" for step in range(_TIMES)])
    config = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), count)
    config["decoder_start_token_id"] = special["startoftranscript"]
    generation = config | {
        "begin_suppress_tokens": [ids.get(_CHARACTERS[ord(" ")], count), count],
        "suppress_tokens": [special[name] for name in ("startoftranscript", *_AFTER_LANGUAGES[:-1])],
        "no_timestamps_token_id": special["notimestamps"],
        "prev_sot_token_id": special["startofprev"],
        "max_initial_timestamp_index": round(1 / TIME_STEP),
        "max_length": sizes.decoder_positions,
        "is_multilingual": sizes.vocabulary > min(_ORDINARY),
    }
    if generation["is_multilingual"]:
        generation["lang_to_id"] = {f"<|{name}|>": special[name] for name in _LANGUAGES if name in special}
        generation["task_to_id"] = {name: special[name] for name in ("translate", "transcribe")}
    features = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": sizes.mels,
        "chunk_length": round(sizes.encoder_positions * TIME_STEP),
    }
    contents = {"config.json": config, GENERATION: generation, "preprocessor_config.json": features}
    texts = {name: json.dumps(data, indent=2) for name, data in contents.items()}
    return Assets(
        {name: text.encode() for name, text in (texts | {"tokenizer.json": tokenizer.to_str()}).items()}
    )


def _merges(ids: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Tokens are in the order of their merges, so the earlier ones take each apart into its two halves."""
    for token, id in ids.items():
        parts = list(token)
        while len(parts) > 2:
            best, place = min((ids.get(a + b, id), n) for n, (a, b) in enumerate(itertools.pairwise(parts)))
            if best >= id:
                break
            parts[place : place + 2] = ["".join(parts[place : place + 2])]
        if len(parts) == 2 and all(part in ids for part in parts):
            yield parts[0], parts[1]
