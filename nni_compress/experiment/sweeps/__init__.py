"""An experiment's `search:` section, whose trials each run all its stages."""
