"""The language that a multilingual model is told: the user's, or else each row's."""

import dataclasses
import logging
from collections.abc import Sequence

from samebits.data.entries import Directions
from samebits.data.languages import language_code
from samebits.data.speech import Clip
from samebits.data.windows import Window
from samebits.errors import some
from samebits.tasks.options import DataOptions

_log = logging.getLogger(__name__)


def under_options(clips: Sequence[Clip], options: DataOptions) -> list[Clip]:
    """Applies `--language` and `--task` to every clip, and warns of rows that say otherwise."""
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


def shared_directions(clips: Sequence[Clip | Window]) -> Directions:
    """The language and the task on which all the rows agree."""
    values = (set(column) for column in zip(*(clip.directions for clip in clips), strict=True))
    return Directions(*(next(iter(found)) if len(found) == 1 else None for found in values))
