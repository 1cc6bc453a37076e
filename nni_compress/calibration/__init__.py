"""Streamed statistics, from training steps or from calibration batches."""
