"""When to cut, and keeping what is cut at zero."""
