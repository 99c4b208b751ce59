"""d-Matrix's dmx-compressor: its per-module configs and state files."""

from samebits.targets.dmx.states import fetch_states
from samebits.targets.dmx.target import DmxTarget

TARGET = DmxTarget()

__all__ = ["TARGET", "fetch_states"]
