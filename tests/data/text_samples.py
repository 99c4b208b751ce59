"""A little text, and tokenizers trained on it."""

import functools
import json

import numpy as np
from tokenizers import Tokenizer

from samebits.data.text_tokens import TextCodec, train_tokenizer

WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "Héllo",
    "naïve",
    "世界",
    "🙂",
    "1984",
    "it's",
    ",",
    ".\n",
    "\n\n",
    " ",
]
VOCAB = 320


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@functools.cache
def tokenizer_files():
    return train_tokenizer([prose(2000)], VOCAB, chat=True)


def make_codec(template=None):
    assets = tokenizer_files() | ({} if template is None else {"chat_template.jinja": template.encode()})
    return TextCodec(Tokenizer.from_buffer(assets["tokenizer.json"]), assets)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
