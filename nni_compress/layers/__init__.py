"""What each type of layer is. One `LayerAdapter` subclass holds all that is known about a type."""

# Importing an adapter's module registers it.
from nni_compress.layers import (  # noqa: F401
    attention,
    convolution,
    deformable,
    experts,
    linear,
    norms,
    per_channel,
    recurrent,
    windows,
)
