"""How channels go through each of torch's operations. Importing a module registers its rules."""

from nni_compress.graph.rules import (  # noqa: F401
    attention,
    layers,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
)
