"""Running a user's model without leaving a trace on it. Torch's private names are used here."""
