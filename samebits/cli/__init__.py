"""The command line: argument parsing, printing, and the commands that chain several verbs."""

from samebits.cli.entry import main

__all__ = ["main"]
