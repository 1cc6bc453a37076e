"""Choosing which steps compute on bytes, by their noise against their time.

An activation adds its noise if any step beside it takes bytes, and needs a conversion if some do
and some don't. At a given price of noise, the cheapest choice is then a minimum cut of a graph
(Kolmogorov and Zabih, 2004), with the steps on bytes on the side of the source.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

import networkx

from nni_compress.quantizers.in_bytes.graph import Activation, Graph, Step
from nni_compress.runtimes.costs import Costs

_BYTES, _FLOATS = "bytes", "floats"
_MOST_PRICE, _BISECTIONS = 4096.0, 8


def place(
    graph: Graph,
    costs: Costs,
    noise: Mapping[Activation, float],
    allowed: Container[Step],
    required: Container[Step],
    most_error: float,
) -> set[Step]:
    """Return the steps on bytes: the fastest choice that we find within the error."""
    times = {step: _times(step, costs) for step in graph.steps if step in allowed}
    total = sum(map(min, times.values()))

    def cut(price: float) -> set[Step]:
        network: networkx.DiGraph[object] = networkx.DiGraph()
        network.add_nodes_from([_BYTES, _FLOATS])

        def pay(first: object, second: object, cost: float | None = None) -> None:
            """The first on bytes and the second in float costs this, or is ruled out."""
            network.add_edge(first, second, **{} if cost is None else {"capacity": round(cost)})

        for step in graph.steps:
            if step not in times:
                pay(step, _FLOATS)
            elif step in required:
                pay(_BYTES, step)
            else:
                pay(_BYTES, step, times[step][0])
                pay(step, _FLOATS, times[step][1])
        for activation, squared_error in noise.items():
            is_rounded, is_only_bytes = (activation, _BYTES), (activation, _FLOATS)
            conversion = costs.call + costs.conversion * activation.size
            pay(is_rounded, _FLOATS, conversion + price * total * squared_error)
            if activation.maker is not None:
                pay(_BYTES, is_only_bytes, conversion)
            for step in activation.steps:
                pay(step, is_rounded)
                pay(is_only_bytes, step)
        _, (on_bytes, _) = networkx.minimum_cut(network, _BYTES, _FLOATS)
        return {step for step in times if step in on_bytes}

    def is_within(steps: set[Step]) -> bool:
        return sum(n for each, n in noise.items() if steps & {*each.steps}) <= most_error**2

    low, high = costs.price, _MOST_PRICE
    if is_within(chosen := cut(low)):
        return chosen
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_within(cut(middle)) else (middle, high)
    return cut(high)


def _times(step: Step, costs: Costs) -> tuple[float, float]:
    size = max(each.size for each in (step.outputs if step.target else step.activations))
    in_float, on_bytes = (cost.of(size, step.macs) for cost in costs.steps[step.kind])
    weights = step.target.layer.shape.numel() if step.target else 0
    return in_float + costs.float_weight * weights, on_bytes
