"""Quantisation-aware training."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.flow import Flow
from nni_compress.config.entries import SELECTORS, ConfigList
from nni_compress.errors import ConfigError, listing
from nni_compress.execution import steps
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import LocalHook, clean_copy, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.profiling.fidelity import measure_fidelity
from nni_compress.quantized.points import RoundActivation
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.conversion import convert
from nni_compress.quantizers.folding import fold_norms
from nni_compress.quantizers.points import find_rounded
from nni_compress.quantizers.report import QuantizeReport, build_report, choices_of
from nni_compress.quantizers.simulation import Point, Ranges, SimulatedWeight, Simulation, StandIns
from nni_compress.quantizers.targets import Target, check_config, check_finite, find_targets
from nni_compress.support.states import check_format
from nni_compress.surgery import probes
from nni_compress.surgery.edits import Surgery
from nni_compress.surgery.report import Result

FORMAT = "nni_compress.quantizer"
VERSION = 1


class QATQuantizer(steps.StepListener):
    """Simulates rounding while a model trains, and then converts it to integers.

    The model keeps its parameters and its `state_dict`, so optimizers, DDP and pruners work as
    usual. The ranges are kept here, and are learned at each optimizer step.

    Args:
        config_list: Selects layers, and may give them `quant_types` (by default `weight` and
            `input`), `quant_bits` or `format`, `group_size` and `quant_start_step`. An entry
            without `weight` rounds only activations, of any module, such as a ReLU.
        optimizer: The one whose steps count. By default that is any which trains the model.
        dummy_input: Lets `convert` fold norms, check the result and time it.

    Examples:
        >>> model = nn.Linear(8, 4)
        >>> quantizer = nc.QATQuantizer(model, [{"op_types": ["Linear"], "quant_bits": 4}])
        >>> optimizer = torch.optim.SGD(quantizer.compress().parameters())
        >>> model(torch.randn(16, 8)).square().mean().backward()
        >>> optimizer.step()
        >>> quantizer.convert().model.weight.bits
        4
    """

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        *,
        dummy_input: Any = None,
    ) -> None:
        self._entries = check_config(config_list, is_training=True)
        self.model, self._given_model, self._dummy_input = unwrap(model), model, dummy_input
        refuse_quantized(self.model, "training")
        refuse_sharded(self.model, "QATQuantizer needs whole weights; use DDP")
        if not isinstance(optimizer, Optimizer | None):
            raise ConfigError(
                f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer"
            )
        self._optimizer, self._ranks, self._step = optimizer, Ranks(), 0
        targets, points = find_rounded(self.model, self._entries)
        check_finite(targets)
        self._simulations = {target.layer.tensor_fqn: Simulation(target) for target in targets}
        self._points = [Point(*place, start) for place, start in points.items()]
        self._ranges: dict[str, Ranges] = {
            f"{each.name}:{each.side}": each for each in self._points
        }
        self._ranges |= self._simulations
        self._hooks: list[RemovableHandle] = []

    def compress(self) -> nn.Module:
        """Start simulating, and return the model."""
        if not self._hooks:
            by_module: dict[nn.Module, StandIns] = defaultdict(StandIns)
            for simulation in self._simulations.values():
                for place in simulation.target.layer.ref.places:
                    proxy, path = SimulatedWeight(simulation, place), place.module_name.split(".")
                    for depth in range(len(path) + 1):
                        owner = self.model.get_submodule(".".join(path[:depth]))
                        by_module[owner].proxies[place] = proxy
            for module, stand_ins in by_module.items():
                enter, leave = LocalHook(stand_ins.enter), LocalHook(stand_ins.leave)
                self._hooks.append(module.register_forward_pre_hook(enter))
                self._hooks.append(module.register_forward_hook(leave, always_call=True))
            self._hooks += [p.attach(self.model.get_submodule(p.name)) for p in self._points]
            steps.listen(self)
        self._activate()
        return self._given_model

    def finalize(self) -> nn.Module:
        """Stop simulating, and return the float model. `convert` still works afterwards."""
        while self._hooks:
            self._hooks.pop().remove()
        steps.unlisten(self)
        return self._given_model

    def _activate(self) -> None:
        for each in self._ranges.values():
            each.is_active = self._step >= each.start

    def before_update(self, step: steps.Step) -> None:
        """Learn from the gradients of all ranks, and take in the ranges that they have seen."""
        own = self.model.parameters()
        wanted = steps.parameter_ids(self._optimizer) if self._optimizer else set(map(id, own))
        if wanted.isdisjoint(step.parameter_ids):
            return
        simulations = self._ranges.values()
        learned = [each for simulation in simulations for each in simulation.learned.values()]
        if gradients := [each.take_gradient().cpu() for each in learned]:
            mean = self._ranks.mean(torch.cat([each.flatten() for each in gradients]))
            parts = mean.split([each.numel() for each in gradients])
            for each, part in zip(learned, parts, strict=True) if mean.isfinite().all() else ():
                each.update(part.view_as(each.value))

        seen = self._ranks.gather([simulation.seen for simulation in simulations])
        for simulation, *by_rank in zip(simulations, *seen, strict=True):
            for side in simulation.sides:
                if found := [extremes[side] for extremes in by_rank if side in extremes]:
                    simulation.observe(side, min(f[0] for f in found), max(f[1] for f in found))
            simulation.seen = {}
        self._step += 1
        self._activate()

    def state_dict(self) -> dict[str, Any]:
        """Return the ranges and the step, as tensors and plain data."""
        layers = {
            name: {
                "observed": dict(each.observed),
                "learned": {side: value.state_dict() for side, value in each.learned.items()},
            }
            for name, each in self._ranges.items()
        }
        return {"format": FORMAT, "version": VERSION, "step": self._step, "layers": layers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, and start simulating. Load the model's weights as usual."""
        check_format(state, FORMAT, VERSION, "quantizer")
        ours, theirs = _shapes(self.state_dict()), _shapes(state)
        if other := sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n)):
            raise ConfigError(
                f"the state and this quantizer differ in {listing(other)}; use the model and the "
                "config_list that the state was saved with"
            )
        for name, each in self._ranges.items():
            each.observed, each.seen = dict(state["layers"][name]["observed"]), {}
            for side, value in each.learned.items():
                value.load_state_dict(state["layers"][name]["learned"][side])
        self._step = state["step"]
        self.compress()

    @entry_point()
    @torch.no_grad()
    def convert(self) -> Result[nn.Module, QuantizeReport]:
        """Return a quantised copy that computes what was simulated, and a report on it."""
        if not self._step and any(each.sides for each in self._ranges.values()):
            raise ConfigError(
                "the activations' ranges come from training, and there has been no optimizer step "
                "since compress(); train first, or use quantize"
            )
        twin, dense = clean_copy(self.model).eval(), clean_copy(self.model)
        checks, gains, device = [], dict[str, torch.Tensor](), device_of(twin)
        points = [point for point in self._points if point.observed]
        edits = [RoundActivation(p.name, p.side, p.range(p.side, device)) for p in points]
        Surgery(edits).apply(twin)
        if self._dummy_input is not None:
            checks = [probes.probe_of(example := probes.with_noise(self._dummy_input))]
            twin, gains = fold_norms(twin, find_rounded(twin, self._entries)[0], checks)
        targets = [self._as_learned(each) for each in self._targets_in(twin)]

        def rounded(target: Target) -> QuantizedWeight:
            codes, scales, _ = self._simulations[name := target.layer.tensor_fqn].rounded()
            scales = target.format.rescaled(scales, gains[name]) if name in gains else scales
            return target.quantized(codes, scales)

        flow, fidelity = Flow(twin, checks[0]) if checks else None, None
        convert(
            twin, targets, lambda: {t.layer.tensor_fqn: rounded(t) for t in targets}, flow, checks
        )
        if checks:
            data = Calibration([example], dummy_input=example)
            fidelity = measure_fidelity(twin, dense, data, "dummy_input")
        places = [f"{point.name}:{point.side}" for point in points]
        notes = [f"{listing(places)} are rounded to bytes, and go on as floats."] if places else []
        report = build_report(
            twin, dense, choices_of(targets), "training", self._dummy_input, fidelity, notes
        )
        return Result(twin, report)

    def _targets_in(self, twin: nn.Module) -> list[Target]:
        """Return the targets of the simulated weights in a copy, whose norms may be folded."""
        entries = [
            {key: value for key, value in each.target.layer.config.items() if key not in SELECTORS}
            | {"tensor_fqn": [glob.escape(place.name) for place in each.target.layer.ref.places]}
            for each in self._simulations.values()
        ]
        return find_targets(twin, entries) if entries else []

    def _as_learned(self, target: Target) -> Target:
        simulation, device = self._simulations[target.layer.tensor_fqn], target.layer.stored.device
        target.types = simulation.target.types
        target.ranges = {f"{s}_range": simulation.range(s, device) for s in simulation.observed}
        activations = "static" if "input" in simulation.observed else None
        target.set_mode(activations=activations, rounds_output="output" in simulation.observed)
        if "input" in simulation.sides and activations is None and target.layer.is_matrix:
            target.reasons.append("training showed no input that could be rounded")
        return target


QAT_Quantizer = QATQuantizer


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {side: each["value"].shape for side, each in layer["learned"].items()}
        for name, layer in state["layers"].items()
    }
