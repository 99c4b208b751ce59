"""Next-token prediction on text, token ids and MIDI."""
