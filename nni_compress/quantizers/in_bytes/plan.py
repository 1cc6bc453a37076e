"""Deciding which activations are bytes, simulating that for the refit, and storing it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from nni_compress.calibration.data import Calibration, evenly_spaced
from nni_compress.calibration.fast_layout import in_fast_layout
from nni_compress.calibration.flow import Flow
from nni_compress.calibration.lockstep import current_pass
from nni_compress.execution.batches import device_of, tensors_in, to_device
from nni_compress.execution.modes import evaluating
from nni_compress.quantized.activations import rounded
from nni_compress.quantized.points import RoundActivation
from nni_compress.quantizers.in_bytes.equalising import equalise
from nni_compress.quantizers.in_bytes.graph import Activation, Graph, Site, Step
from nni_compress.quantizers.in_bytes.histograms import Rounding, at_sites, measure_roundings
from nni_compress.quantizers.in_bytes.placement import place
from nni_compress.quantizers.targets import Target
from nni_compress.runtimes.costs import Costs
from nni_compress.surgery.edits import Surgery
from nni_compress.surgery.probes import Probe

MOST_ERROR = 0.12  # the relative error of the outputs that rounding these activations may cause
_SAMPLES = 128  # of which half give the ranges, and half judge them


@dataclass
class Plan:
    """All places at which the model will round, and those of them that aren't convolutions."""

    ranges: dict[Site, Tensor] = field(default_factory=dict)
    points: list[nn.Module] = field(default_factory=list)

    def round_at_source(self, activation: Activation, on_bytes: set[Step], range_: Tensor) -> None:
        """Round it for all its readers, unless only convolutions want that: they do it anyway."""
        takers, maker = on_bytes.intersection(activation.steps), activation.maker
        if activation.module is None or all(s.target and s is not maker for s in takers):
            return
        self.ranges[activation.module, "output"] = range_
        if maker and maker.target:
            maker.target.ranges["output_range"] = range_
            maker.target.set_mode(rounds_output=True)
        else:
            self.points.append(activation.module)

    def round_input(self, target: Target, activation: Activation, range_: Tensor) -> None:
        target.ranges["input_range"] = range_
        target.set_mode(activations="static")
        if (activation.module, "output") not in self.ranges:
            self.ranges[target.layer.module, "input"] = range_

    def simulated(self) -> AbstractContextManager[None]:
        """Inside the block, the passes that layers are refitted on round as the model will."""
        return at_sites({site: partial(_simulate, each) for site, each in self.ranges.items()})

    def add_points(self, model: nn.Module) -> None:
        names = {module: name for name, module in model.named_modules()}
        edits = [RoundActivation(names[m], "output", self.ranges[m, "output"]) for m in self.points]
        Surgery(edits).apply(model)


def _simulate(range_: Tensor, x: Tensor) -> Tensor:
    running = current_pass()
    return x if running is None or running.is_dense else rounded(x, range_).to(x.dtype)


@dataclass
class Planner:
    """Sets the modes and the ranges of a model's convolutions.

    Attributes:
        asked: The argument `activations`. With "static", each rounds its input whatever it costs.
    """

    model: nn.Module
    flow: Flow
    data: Calibration
    costs: Costs
    asked: str | None
    is_symmetric: bool

    def plan(self, convolutions: Sequence[Target], probe: Probe) -> Plan:
        """Equalise the model, and make it round all that the runtime will."""
        graph, data = Graph(self.flow, convolutions), _some_batches(self.model, self.data)
        equalise(self.model, graph, data, probe)
        allowed = self._possible(graph, {each for each in graph.activations if each.module})
        roundings = self._measure(_beside(graph, allowed), data)
        plan, on_bytes = Plan(), self._place(graph, roundings, allowed)
        for activation in _beside(graph, on_bytes):
            plan.round_at_source(activation, on_bytes, roundings[activation].range)
        for step in graph.steps:
            if step.target and step in on_bytes:
                plan.round_input(step.target, step.inputs[0], roundings[step.inputs[0]].range)
            elif step.target:
                step.target.reasons.append("bytes would save too little time for their noise")
        return plan

    def add_output_ranges(self, static: Sequence[Target]) -> None:
        """In a model that is made for torch, choose the convolutions that an export has on bytes.

        Those get an `output_range`, which torch doesn't apply. The inputs' ranges stay as they are.
        """
        graph = Graph(self.flow, static)
        layers = {step: step.target for step in graph.steps if step.target}
        roundings = {s.inputs[0]: Rounding(t.ranges["input_range"], 0) for s, t in layers.items()}
        allowed = self._possible(graph, {*roundings, *(step.outputs[0] for step in layers)})
        if others := [each for each in _beside(graph, allowed) if each not in roundings]:
            roundings |= self._measure(others, _some_batches(self.model, self.data))
        for step in self._place(graph, roundings, allowed) & layers.keys():
            layers[step].ranges["output_range"] = roundings[step.outputs[0]].range

    def _measure(self, some: list[Activation], data: Calibration) -> dict[Activation, Rounding]:
        return measure_roundings(self.model, some, data, is_symmetric=self.is_symmetric)

    def _possible(self, graph: Graph, roundable: Container[Activation]) -> set[Step]:
        """Return the steps that the runtime has on bytes, and around which the model can round."""

        def can_round(step: Step, activation: Activation) -> bool:
            is_input = step.target is not None and activation in step.inputs
            is_input |= all(reader.target for reader in activation.readers)
            return bool(activation.readers) and (activation in roundable or is_input)

        return {
            step
            for step in graph.steps
            if step.kind in self.costs.steps and all(can_round(step, a) for a in step.activations)
        }

    def _place(
        self, graph: Graph, roundings: Mapping[Activation, Rounding], allowed: set[Step]
    ) -> set[Step]:
        noise = {each: roundings[each].noise for each in _beside(graph, allowed)}
        required = {s for s in allowed if s.target and (self.asked == "static" or s.target.types)}
        chosen = place(graph, self.costs, noise, allowed, required, MOST_ERROR)
        # A runtime puts any step on bytes if all around it is rounded.
        are_rounded = set(_beside(graph, chosen))
        return chosen | {step for step in allowed if are_rounded.issuperset(step.activations)}


def _some_batches(model: nn.Module, data: Calibration) -> Calibration:
    batches = list(data.batches)
    size = max((len(each) for each in tensors_in(batches[0]) if each.ndim), default=1)
    some = to_device(evenly_spaced(batches, -(-_SAMPLES // size)), device_of(model))
    with evaluating(model):
        return data.with_batches(in_fast_layout(some, partial(data.run, model)))


def _beside(graph: Graph, steps: set[Step]) -> list[Activation]:
    return [each for each in graph.activations if not steps.isdisjoint(each.steps)]
