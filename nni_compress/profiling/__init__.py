"""What a model costs: parameters, arithmetic, bytes and time."""
