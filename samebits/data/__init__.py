"""Audio, text and MIDI files to arrays."""
