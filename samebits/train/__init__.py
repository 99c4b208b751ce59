"""Losses, the training step, checkpoints and evaluation."""
