import logging
import sys
import time

import pytest

from samebits import progress


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.02)
    caplog.set_level(logging.INFO, "samebits")


def wait_for(text, caplog):
    for _ in range(500):
        if any(text in message for message in caplog.messages):
            return
        time.sleep(0.01)
    raise AssertionError(f"no line has {text!r}: {caplog.messages}")


def test_lines_go_on_during_one_long_call_and_name_the_innermost_work(caplog):
    with progress.bar("Exporting"):
        wait_for("Exporting 0:00:00 so far", caplog)
        for item in progress.track("abc", "Writing"):
            if item == "c":
                wait_for("Writing 2/3  0:00:00 left", caplog)
    time.sleep(0.1)
    caplog.clear()
    time.sleep(0.1)
    assert caplog.messages == []


def test_a_command_shows_plain_lines_on_standard_error_alone(cli, monkeypatch):
    def slow(*_, **__):
        with progress.without_other_output():
            print("a library's own bar", file=sys.stderr)
            time.sleep(0.3)
        return "done"

    monkeypatch.setattr("samebits.sample", slow)
    status, printed, errors = cli("sample", "model", "--out", "out")
    assert (status, printed) == (0, "done\n")
    assert set(errors.splitlines()) <= {f"samebits sample: 0:00:0{seconds} so far" for seconds in range(10)}
    assert errors


def test_a_terminal_gets_bars_and_piped_results_stay_clean(monkeypatch, capsys):
    monkeypatch.setattr(progress, "console", progress.Console(stderr=True, force_terminal=True))
    with progress.bar("Outer"), progress.bar("Inner", 4) as show:
        show(1, "loss 2")
        print("result")
        time.sleep(0.4)
    printed, errors = capsys.readouterr()
    assert printed == "result\n"
    assert all(part in errors for part in ("Outer", "Inner", "1/4", "loss 2"))


def test_one_estimate_covers_all_the_parts(caplog, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.whole(), progress.part(0.5), progress.bar("Training", 4) as show:
        for now[0], done in ((100, 1), (110, 2)):
            progress.advance(done / 4)
            show(done, "loss 2")
        wait_for("Training 2/4  loss 2  about 0:01:00 left in all", caplog)
