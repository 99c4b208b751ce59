"""Parsing the arguments, and turning errors into messages and exit statuses."""

import argparse
import dataclasses
import importlib.metadata
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from samebits import files
from samebits.cli.commands import COMMANDS, Train
from samebits.errors import InputError, RunError
from samebits.progress import bar, console
from samebits.train.config import LENGTHS

_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "HF_HUB_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}
_DESCRIPTION = "Quantize or train a model in its deployment format, export it, and prove that the bits match."


class _Handler(logging.Handler):
    """Prints through the console that draws the progress bars, so that lines appear above them.

    A warning that has been printed is not printed again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._warned:
            console.print(message, markup=False, highlight=False, soft_wrap=True)
        if record.levelno >= logging.WARNING:
            self._warned.add(message)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command. The result is 0 when it is done, 1 for a failed check or run, and 2 for bad input."""
    is_program = arguments is None
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments == ["--version"]:
        print(f"samebits {importlib.metadata.version('samebits')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # Paths and generated text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("samebits"), _Handler()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        if is_program:
            _quieten_libraries()
        _check_names(command := _parse(arguments))
        if is_program:
            _keep_compilations(command)
        with bar(f"samebits {arguments[0]}:"):  # For whatever has no bar of its own.
            return command.run()
    except InputError as error:
        return _fail(error, 2)
    except (RunError, OSError) as error:
        _fail(error, 1)
        if is_program and isinstance(error.__context__, KeyboardInterrupt):
            os._exit(1)  # All is saved. An ordinary exit would wait for a compilation to end.
        return 1
    except MemoryError as error:
        return _fail(f"the machine ran out of memory{f' ({error})' if str(error) else ''}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def _quieten_libraries() -> None:
    """Their warnings are about their own code. PYTHONWARNINGS and their variables bring them back."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        # After a failed write, each of TensorStore's remaining callbacks would print a traceback.
        sys.unraisablehook = lambda _: None
    logging.getLogger().addHandler(logging.NullHandler())
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def _check_names(command: Any) -> None:
    """Finds a mistyped path or recipe before anything is downloaded or loaded."""
    for name in ("data", "eval_data"):
        if (given := getattr(command, name, None)) is not None and not files.as_path(given, name).exists():
            raise InputError(f"{given}: no such file or folder")
    if (recipe := getattr(command, "recipe", None)) is not None:
        from samebits.targets.recipes import check_name

        check_name(recipe)


def _keep_compilations(command: Any) -> None:
    """A run on several hosts keeps its own."""
    from samebits.train import compilations, devices

    if not (isinstance(command, Train) and devices.is_to_join(asked=command.running.distributed)):
        compilations.keep_on_this_host()


def _parse(arguments: list[str]) -> Any:
    name, rest = (arguments[0], arguments[1:]) if arguments else ("", [])
    if name not in COMMANDS:  # tyro prints the help or the error, and exits.
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS, args=arguments, prog="samebits", description=_DESCRIPTION
        )
    default: Any = tyro.MISSING_NONPROP
    if name == "train":
        # The config file supplies the defaults that flags then override.
        first = argparse.ArgumentParser(prog="samebits train", add_help=False, allow_abbrev=False)
        first.add_argument("--config")
        for length in LENGTHS:
            first.add_argument(f"--{length}")
        if (given := first.parse_known_args(rest)[0]).config is not None:
            from samebits.train.arguments import read_config

            default = Train.of(read_config(given.config))
            if any(getattr(given, length) is not None for length in LENGTHS):
                default = dataclasses.replace(default, steps=None, epochs=None)
    markers = (tyro.conf.DisallowNone,)
    return tyro.cli(COMMANDS[name], args=rest, prog=f"samebits {name}", default=default, config=markers)


def _fail(error: object, status: int) -> int:
    print(f"samebits: {str(error) or type(error).__name__}", file=sys.stderr, flush=True)
    return status
