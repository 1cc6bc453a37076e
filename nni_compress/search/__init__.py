"""Choosing how much to cut from each layer, for a budget."""
