"""Weights that are held as integers, and the products that compute with them."""
