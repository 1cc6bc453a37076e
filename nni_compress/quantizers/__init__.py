"""When to quantise, and applying it: after training in one call, or simulated during it."""
