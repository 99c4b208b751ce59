"""Refusing a folder that holds several splits, so that no test data is trained on."""

import re
from collections.abc import Sequence
from pathlib import Path

from samebits.errors import InputError, some

_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|validation|valid|val|dev|eval|test(?:ing)?)(?![a-z])")


def check_one_split(paths: Sequence[Path], folder: Path) -> None:
    """Refuses files that belong to several splits.

    Among many other files, one called `test` and one called `train` are not taken for splits.
    """
    names = [path.relative_to(folder).as_posix().lower() for path in paths]
    tags = [_SPLIT.findall(name)[:1] for name in names]
    splits = {tag[0]: path for tag, path in zip(tags, paths, strict=True) if tag}
    plainly_named = any(re.search(r"(^|/)train(ing)?([-_][^/]*/|[/.]|$)", name) for name in names)
    if len(splits) > 1 and (all(tags) or plainly_named):
        raise InputError(
            f"{folder}: has the splits {some(sorted(splits))}, "
            f"as in {some(list(splits.values()), 2)}; name one file, or a folder of one split"
        )
