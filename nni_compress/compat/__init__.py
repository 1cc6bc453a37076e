"""What keeps other people's code and files working: old import paths, and NNI's names."""
