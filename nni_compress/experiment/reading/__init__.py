"""Reading what a user wrote: the YAML file, its overrides, its secrets and its code."""
