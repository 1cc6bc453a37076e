"""An experiment's data, from built-in sets, files and folders, or the user's own code."""
