"""Validate a `config_list`, and resolve it to the tensors that it selects."""
