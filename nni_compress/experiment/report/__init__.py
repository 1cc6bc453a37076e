"""The reports of a finished run: a table for the terminal, and an HTML page."""
