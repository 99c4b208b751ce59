"""Choosing codes and scales from data, one layer at a time."""
