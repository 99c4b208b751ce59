"""Batches, losses, scores and decoding, for each kind of model."""
