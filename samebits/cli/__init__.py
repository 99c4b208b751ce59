"""The command line: argument parsing and printing only."""

from samebits.cli.entry import main

__all__ = ["main"]
