"""Choosing each weight's format, within a size."""
