"""A model's forward pass, traced into a small graph that every target lowers to its runtime's nodes."""
