"""Choosing how much to prune from each layer, so that a model meets a budget."""
