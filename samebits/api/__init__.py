"""The public functions, which join models, training and targets. Import them from `samebits`."""
