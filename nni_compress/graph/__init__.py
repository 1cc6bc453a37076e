"""Which channels and heads of a model must be cut together."""
