"""Audio, text and MIDI files to arrays."""

from samebits.data.audio import read_audio
from samebits.data.midi import tokenize_midi, write_midi

__all__ = ["read_audio", "tokenize_midi", "write_midi"]
