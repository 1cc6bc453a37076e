"""Building or loading an experiment's model, and checking that it fits the data."""
