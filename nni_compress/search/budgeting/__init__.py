"""Dividing a budget among the methods' cuts, and measuring that it is met."""
