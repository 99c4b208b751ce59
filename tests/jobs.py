"""Following a job's page: the commands in its `console` blocks, and the lines that it shows under them."""

import os
import re
import subprocess
from typing import NamedTuple

from tests.conftest import ROOT

NAMES = ("quantizing", "chats", "subtitles", "parakeet", "npu", "own-loop", "accelerators")


class Result(NamedTuple):
    command: str
    shown: list[str]
    printed: str

    def missing(self):
        """The shown lines that were not printed. Numbers may differ, and `...` stands for anything.

        A model's own words depend on the processor, so only half of those have to be there.
        """
        if self.command.startswith(("llama-cli", "samebits transcribe")):
            words, printed = (re.findall(r"[a-z]+", x.lower()) for x in (" ".join(self.shown), self.printed))
            return [] if sum(word in printed for word in words) >= len(words) / 2 > 0 else self.shown
        printed = [_masked(line) for line in self.printed.splitlines()]
        patterns = {line: ".*".join(map(re.escape, _masked(line).split("..."))) for line in self.shown}
        return [line for line, x in patterns.items() if not any(re.fullmatch(x, one) for one in printed)]


def _masked(line):
    return re.sub(r"\d+([.,]\d+)*(e[-+]\d+)?", "0", " ".join(line.split()))


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def commands(text):
    """Each command, with the lines under it."""
    for block in re.findall(r"(?ms)^```console\n(.*?)^```", text):
        for part in re.split(r"(?m)^\$ ", block)[1:]:
            command, *shown = filter(None, part.splitlines())
            yield command, shown


def lay_out(folder, files):
    """Puts the inputs that the pages name into the folder."""
    for name, source in {"chats.jsonl": ROOT / "benchmarks" / "habit_chats.jsonl", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(source)
    (folder / "experiment.py").write_text(re.search(r"(?s)```python\n(.*?)```", page("own-loop"))[1])


def follow(name, folder, programs):
    """Runs the page's commands in a shell. What they print stays in `printed.txt`, to renew the page from."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    results = []
    for command, shown in commands(page(name)):
        done = subprocess.run(command, shell=True, cwd=folder, env=environment, errors="replace", **streams)
        with (folder / "printed.txt").open("a") as file:
            file.write(f"$ {command}\n{done.stdout}")
        assert done.returncode == 0, f"{command}\n{done.stdout}"
        results.append(Result(command, shown, done.stdout))
    return results
