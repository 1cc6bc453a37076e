"""An experiment's data, from built-in sets, files and folders, or the user's own code.

A *split* is the training, validation or test part of the data. Most splits read from a *source*: an
object whose length is its number of samples, and which returns a batch when it is called with a
tensor of sample indices.
"""
