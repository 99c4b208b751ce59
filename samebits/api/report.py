"""`report`: one self-contained HTML page about a run."""

from pathlib import Path

from samebits import files, output
from samebits.data.rows import DataLike, as_source
from samebits.errors import InputError
from samebits.reports.findings import examine
from samebits.reports.run import Run
from samebits.storage.sources import ModelLike
from samebits.tasks.options import DataOptions, as_options


def report(
    run: files.PathLike,
    data: DataLike | None = None,
    *,
    out: files.PathLike | None = None,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
) -> Path:
    """Writes an HTML page that compares a run's model with the float, the rounded and the calibrated one.

    Args:
        run: The `out` folder of a run of one of the built-in families.
        data: Rows or a path. The default is the run's evaluation data, or else a sample of its training data.
        out: The page to write. The default is `report.html` in the run.
        teacher: What KL is measured from. The default is the run's teacher, or else the float model.
        options: How the data is read. What they leave unset keeps the run's value.

    Returns:
        The path of the page.

    Raises:
        InputError: If `run` is not a run, or `out` cannot be written or is another kind of file.
    """
    from samebits.reports.page import render  # Importing matplotlib would slow every other command.

    source, options = None if data is None else as_source(data), as_options(options)
    record = Run.read(files.as_path(run, "run"))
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
    findings = examine(record, source, teacher, options)
    output.write_whole(out, render(findings).encode(errors="backslashreplace"))
    return out
