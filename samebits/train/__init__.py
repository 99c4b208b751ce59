"""Losses, calibration, the training step, checkpoints and evaluation."""
