"""The one training loop, and recovery after a cut."""
