"""`report`: one self-contained HTML page about a run."""

from pathlib import Path

from flax import nnx

from samebits import files, output
from samebits.data.rows import DataLike, as_source
from samebits.errors import InputError, check_callable, check_type
from samebits.reports.findings import examine
from samebits.reports.own_model import examine_own
from samebits.reports.run import Run
from samebits.storage import manifest
from samebits.storage.sources import ModelLike
from samebits.tasks.base import UserLoss
from samebits.tasks.options import DataOptions, as_options


def report(
    run: files.PathLike,
    data: DataLike | None = None,
    *,
    out: files.PathLike | None = None,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
    model: nnx.Module | None = None,
    loss: UserLoss | None = None,
) -> Path:
    """Writes an HTML page that compares a run's model with the float, the rounded and the calibrated one.

    Args:
        run: The `out` folder of a run.
        data: Rows or a path. The default is the run's evaluation data, or else a sample of its training data.
        out: The page to write. The default is `report.html` in the run.
        teacher: What KL is measured from. The default is the run's teacher, or else the float model.
        options: How the data is read. What they leave unset keeps the run's value.
        model: For a run of your own class, the module that it began with. It is not changed.
        loss: For such a run, `loss(model, batch)`, as for `finetune`.

    Returns:
        The path of the page.

    Raises:
        InputError: If `run` is not a run, or `out` cannot be written or is another kind of file.
    """
    from samebits.reports.page import render  # Importing matplotlib would slow every other command.

    source, options = None if data is None else as_source(data), as_options(options)
    check_type("model", model, nnx.Module | None, "the nnx.Module that the run began with")
    check_callable("loss", loss, "model", "batch")
    record = Run.read(files.as_path(run, "run"))
    if "family" in (manifest.read(record.last_model, "model") or {"family": None}):
        if model is not None or loss is not None:
            raise InputError(f"{run}: is a run of a built-in family; leave out model= and loss=")
    elif model is None:
        raise InputError(f"{run}: is a run of your own class; in Python, call samebits.report with model=")
    out = record.folder / "report.html" if out is None else files.as_path(out, "out")
    if out.is_dir() or (out.exists() and out.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{out}: exists and is not an HTML file; name a .html file with --out")
    partial = out.with_name(f".{out.name}.partial")
    try:  # Before the scoring, which takes long.
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        partial.unlink()
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}); choose another --out") from None
    if model is None:
        findings = examine(record, source, teacher, options)
    else:
        findings = examine_own(record, model, source, teacher, loss, options)
    output.write_whole(out, render(findings).encode(errors="backslashreplace"))
    return out
