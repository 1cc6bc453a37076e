"""Quantising a convolutional network for a runtime that keeps its activations as bytes.

There an operation computes with integers only if its output is rounded as well as its inputs. So
the choice is no longer one for each layer: `graph` finds the operations and the tensors between
them, `histograms` measures what rounding each tensor would cost, `placement` weighs that against
time, and `plan` puts the result into the model.
"""
