"""What a finished run shows to people: a table, and a page."""
