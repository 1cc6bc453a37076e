"""Reading what a user wrote: the YAML file, its overrides, its secrets and the code that it names."""
