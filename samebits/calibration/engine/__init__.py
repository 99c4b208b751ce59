"""Runs a model a block at a time. It owns memory, devices and resuming, and knows no method."""
