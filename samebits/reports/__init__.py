"""`report`: one self-contained HTML page about a run."""

from pathlib import Path

from samebits import files, output
from samebits.errors import InputError
from samebits.reports.findings import examine
from samebits.reports.run import Run
from samebits.tasks.setup import ModelLike
from samebits.train.config import DataOptions


def report(
    run: files.PathLike,
    data: files.PathLike | None = None,
    *,
    out: files.PathLike | None = None,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
) -> Path:
    """Compares a run's model with the float, the plainly rounded and the calibrated one, and writes the page.

    `data` defaults to the run's evaluation data, or else to a sample of its training data. KL is measured
    from `teacher`, which defaults to the run's teacher, or else to the float model. `options` that are unset
    keep the run's values. The result is `out`, which defaults to `RUN/report.html`.
    """
    from samebits.reports.page import render  # Importing matplotlib would slow every other command.

    record = Run.read(Path(run).expanduser())
    out = record.folder / "report.html" if out is None else Path(out).expanduser()
    if out.is_dir() or (out.exists() and out.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{out}: exists and is not an HTML file; name a .html file with --out")
    partial = out.with_name(f".{out.name}.partial")
    try:  # Before the scoring, which takes long.
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        partial.unlink()
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}); choose another --out") from None
    findings = examine(record, None if data is None else Path(data), teacher, options or DataOptions())
    output.write_whole(out, render(findings).encode(errors="backslashreplace"))
    return out
