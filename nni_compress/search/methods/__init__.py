"""The ways in which the search can save, and how each measures the error of its cuts."""
