"""Flax NNX layers whose weights and activations are slots that a recipe fills."""
