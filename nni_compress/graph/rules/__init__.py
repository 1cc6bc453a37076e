"""The built-in rules, which say how channels go through each of torch's operations.

A *rule* is a function that takes a `Call` and works out the output's labels from those of the
arguments. Whatever it doesn't mention is pinned, so a rule that meets a case it doesn't support can
simply return. See `graph.identities` for the terms. Importing a module registers its rules.
"""

from nni_compress.graph.rules import (  # noqa: F401
    attention,
    experts,
    indexing,
    layers,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
)
