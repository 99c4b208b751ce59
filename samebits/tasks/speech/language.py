"""The language that a multilingual model is told: the user's, each row's, its own, or the one it hears."""

import dataclasses
import logging
from collections.abc import Sequence

from jax import Array

from samebits.data.entries import Directions
from samebits.data.languages import language_code
from samebits.data.speech import Clip
from samebits.errors import some
from samebits.models.base import SpeechModel
from samebits.tasks.options import DataOptions

_log = logging.getLogger(__name__)


def under_options(clips: Sequence[Clip], options: DataOptions) -> list[Clip]:
    """`--language` and `--task` count for every row. The user is told of rows that say otherwise."""
    given = Directions(options.language and language_code(options.language), options.task)
    for index, name in enumerate(given._fields):
        others = {clip.directions[index] for clip in clips} - {None, given[index]}
        if given[index] and others:
            _log.warning(
                "--%s %s overrides the data's own %s: %s.",
                name,
                given[index],
                name,
                some(sorted(map(str, others))),
            )
    return [dataclasses.replace(clip, directions=given.or_else(clip.directions)) for clip in clips]


def shared_directions(clips: Sequence[Clip]) -> Directions:
    """What all the rows agree on."""
    values = (set(column) for column in zip(*(clip.directions for clip in clips), strict=True))
    return Directions(*(next(iter(found)) if len(found) == 1 else None for found in values))


def heard_language(model: SpeechModel, states: Array) -> str | None:
    """A language other than English that a model, which was told none, plainly hears in these states."""
    language = model.detect_language(states)
    if language in (None, "en"):
        return None
    _log.warning(
        "No language is given, and the model hears %r, which is used; --language chooses another.", language
    )
    return language
