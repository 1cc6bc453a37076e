"""After pruning: shrink, measure, save, load and export."""
