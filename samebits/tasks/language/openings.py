"""How the texts begin that a language model writes for its own calibration: chats, prose and code, and the
same in the other languages that it knows."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from samebits.data.chat import DATE, Variables
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.layers.compiled import compiled_by_layer
from samebits.models.base import LanguageModel
from samebits.tasks.losses import cross_entropy

_REQUESTS = (
    *("", "", "", "", "", "What", "How", "Why", "Can you", "I", "My", "Write a", "Explain", "Give me"),
    *("Summarize this:", "Rewrite the following", "List", "Which", "Suggest", "Tell me a story about"),
    *("Write a function that", "Solve", "Here is a word problem:", "A shop sells", "Fix this code:\n"),
    *("Translate", "Draft an email", "Classify the following", "If a", "Return JSON with"),
)
"""The user's first words. The model writes the rest of the request, and then answers it."""
_PROSE = (
    *("The", "In 19", "# History of", "By the time", '"I', "Chapter", "Abstract\n", "Dear", "On Tuesday,"),
    *("Born in", "The first", "Posted on", "The city of", "Question:", "She", "According to", "Review:"),
    *("The album", "During the war,", "The species", "He was", "Ingredients", "The season", "Theorem"),
)
_CODE = (
    *("import", "def", "class", '"""', "#include <", "from", "function", "package", "# Copyright", "SELECT"),
    *("#!/bin/bash\n", "    def __init__(self,", "<!DOCTYPE html>\n", "        if", "{\n", "use std::"),
)
_ENGLISH = "The old town lies beside a river, and many people visit it in the summer."
_TRANSLATIONS = (
    "老城坐落在一条河边，夏天有很多人来这里游览。",  # noqa: RUF001
    "La ciudad vieja está junto a un río, y mucha gente la visita en verano.",
    "La vieille ville se trouve au bord d'une rivière, et beaucoup de gens la visitent en été.",
    "Die Altstadt liegt an einem Fluss, und viele Menschen besuchen sie im Sommer.",
    "Старый город стоит на реке, и летом его посещает много людей.",  # noqa: RUF001
    "旧市街は川のそばにあり、夏には多くの人が訪れます。",
    "A cidade velha fica ao lado de um rio, e muitas pessoas a visitam no verão.",
    "تقع البلدة القديمة بجانب نهر، ويزورها كثير من الناس في الصيف.",
    "구시가지는 강가에 있고, 여름에는 많은 사람들이 찾아옵니다.",
    "La città vecchia si trova accanto a un fiume, e molte persone la visitano d'estate.",
    "पुराना शहर एक नदी के किनारे बसा है, और गर्मियों में बहुत से लोग वहाँ आते हैं।",
    "Kota tua itu terletak di tepi sungai, dan banyak orang mengunjunginya pada musim panas.",
    "Phố cổ nằm bên một dòng sông, và nhiều người đến thăm vào mùa hè.",
    "Eski şehir bir nehrin kıyısındadır ve yazın birçok insan burayı ziyaret eder.",  # noqa: RUF001
    "Stare miasto leży nad rzeką i latem odwiedza je wielu ludzi.",
    "De oude stad ligt aan een rivier, en in de zomer komen er veel mensen op bezoek.",
)
"""Of `_ENGLISH`. They all say the same, so what one costs a model in nats shows how well it knows that
language."""
_MOST_SURPRISE = 2.0
"""A language is known if its sentence costs at most this many times the cheapest."""
_SHARE_OF_A_LANGUAGE = 0.015
_SHARES = {"chat": 0.45, "prose": 0.2, "code": 0.2, "any": 0.15}
"""Of the rows that are not in another language. `any` begins with a random token."""
_MARK = "\ufdd2"
"""Unicode keeps it for a program's own use, so it is in no template."""


@dataclasses.dataclass(frozen=True)
class Opening:
    ids: list[int]
    is_chat: bool = False
    """A chat may end its turns. Any other text goes on to the end of its row."""


def openings(
    model: LanguageModel, codec: TextCodec | None, variables: Variables, seed: int
) -> Iterator[Opening]:
    """Yields openings for ever, mixed so that any first few have each kind in its share.

    Without a `codec`, all begin with a random token.
    """
    generator = np.random.default_rng(seed)
    size, start = (model.vocab_size, []) if codec is None else (codec.size, codec.opening)
    kinds: dict[str, Iterator[Opening]] = {
        "any": (Opening([*start, int(generator.integers(size))]) for _ in itertools.count())
    }
    shares = dict(_SHARES)

    def cycle(found: list[Opening]) -> Iterator[Opening]:
        return itertools.cycle([found[index] for index in generator.permutation(len(found))])

    if codec is not None:
        header, foreign = _user_header(codec, variables), _known_translations(model, codec)

        def chats(texts: tuple[str, ...]) -> list[Opening]:
            return [Opening(codec.encode(header + text), is_chat=True) for text in texts if header]

        def documents(texts: tuple[str, ...]) -> list[Opening]:
            return [Opening(codec.encode_prompt(text)) for text in texts]

        listed = {
            "chat": chats(_REQUESTS),
            "prose": documents(_PROSE),
            "code": documents(_CODE),
            "foreign": documents(foreign) + chats(tuple(text[:-1] for text in foreign)),
        }
        kinds |= {kind: cycle(found) for kind, found in listed.items() if found and all(x.ids for x in found)}
        share = _SHARE_OF_A_LANGUAGE * len(foreign)
        shares["foreign"] = share / (1 - share)
    taken = dict.fromkeys(kinds, 0.5)
    while True:
        kind = min(kinds, key=lambda kind: taken[kind] / shares[kind])
        taken[kind] += 1
        yield next(kinds[kind])


def _user_header(codec: TextCodec, variables: Variables) -> str:
    """What the chat template writes before the user's first words, if there is a template."""
    with contextlib.suppress(InputError):
        # With today's date, the same command would write other text tomorrow.
        text = codec.chat.prompt([{"role": "user", "content": _MARK}], {DATE: "2025-01-01", **variables})
        return text[: max(text.find(_MARK), 0)]
    return ""


def _known_translations(model: LanguageModel, codec: TextCodec) -> tuple[str, ...]:
    rows = [codec.encode_prompt(f"\n{text}") for text in (_ENGLISH, *_TRANSLATIONS)]
    length, unknown = min(max(map(len, rows)), model.max_positions), codec.special_tokens.get("unk_token")
    ids = np.array([(row + [0] * length)[:length] for row in rows], np.int32)
    losses = [np.asarray(_losses(model, row[None]))[0] for row in ids]
    is_spelled = [
        len(row) <= length and (unknown is None or codec.tokenizer.token_to_id(unknown) not in row[1:])
        for row in rows
    ]
    nats = np.where(
        is_spelled, [loss[: len(row) - 1].sum() for loss, row in zip(losses, rows, strict=True)], np.inf
    )
    known = np.isfinite(nats) & (nats <= _MOST_SURPRISE * nats.min())
    return tuple(itertools.compress(_TRANSLATIONS, known[1:]))


@compiled_by_layer
def _losses(model: LanguageModel, ids: jax.Array) -> jax.Array:
    return cross_entropy(model(ids), jnp.roll(ids, -1, axis=1))
