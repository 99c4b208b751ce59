"""`plan`: a mixed-precision recipe within a size."""

from samebits import targets
from samebits.calibration.planning import choice as planning
from samebits.data.rows import DataLike, as_source
from samebits.errors import check_count
from samebits.storage.sources import ModelLike, as_model
from samebits.tasks.options import DataOptions, as_options


def plan(
    model: ModelLike,
    data: DataLike,
    *,
    to: str,
    size: int | str,
    batches: int = 2,
    options: DataOptions | None = None,
) -> planning.Plan:
    """Chooses a format for each weight, so that the model fits a size and stays close to the float one.

    Args:
        model: One of the built-in families, a hub id, a checkpoint, a run or an export. It is not changed.
        data: Rows or a path, on which each weight's sensitivity is measured.
        to: The target, among whose formats the choice is made.
        size: The most that the export's weight file may take: bytes, or text such as `"300MB"`.
        batches: How many batches of the data are used.
        options: How the data is read.

    Returns:
        A `Plan` with the `recipe`, its size in `bytes` and its estimated `distance` from the float model.

    Raises:
        InputError: If the target cannot hold the model, or even its narrowest formats are too large.
    """
    source, options = as_source(data), as_options(options)
    limit, target = planning.parse_size(size), targets.target(to)
    check_count("batches", batches)
    return planning.plan(as_model(model), lambda task: task.read(source), target, limit, batches, options)
