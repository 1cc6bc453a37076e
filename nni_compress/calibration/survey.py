"""Finding out, from one forward pass, what happens to each layer's output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.batches import first_tensor, tensors_in
from nni_compress.execution.outputs import predictions
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall

_KEEP_ORDER = {"view", "reshape", "contiguous", "clone", "dropout", "to"}
_ADDITIONS = {"add", "add_", "__add__", "__iadd__"}
_ROUTING = {"topk", "sort", "argsort"}


@dataclass
class Site:
    """The operations around a layer that matter when its weights are refitted.

    Attributes:
        calls: How often the layer runs in one pass.
        is_routed: Whether it runs after a top-k or a sort, as in a mixture of experts. A pruned
            model may then send it different tokens than the dense model does.
        is_pooled: Whether it is a linear layer on tokens, in a model that returns one vector for
            all the tokens of a sample, as a classifier does.
        running_mean: The running mean of the BatchNorm that follows, if it can act as a bias.
        gain: The factor by which that BatchNorm multiplies each output.
        shift: The offset that the BatchNorm then adds.
        shortcut: The module whose input is added to the layer's output by a residual connection.
        projection: The module that this input goes through on the way, if any.
        is_rectified: Whether a ReLU follows, with at most the BatchNorm and the shortcut between.
    """

    calls: int = 0
    is_routed: bool = False
    is_pooled: bool = False
    running_mean: TensorRef | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    shortcut: nn.Module | None = None
    projection: nn.Module | None = None
    is_rectified: bool = False

    def without_shortcut(self) -> Site:
        """Return a copy without the shortcut and the ReLU, to fit only the layer's own output."""
        return replace(self, shortcut=None, is_rectified=False)


class _Surveyor(LayerMode):
    """Tracks each layer's output through a forward pass, and fills in the layer's `Site`.

    A "time" here is the number of layer calls so far.
    """

    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        super().__init__()
        self._refs = {id(ref.tensor): ref for ref in tensors.values()}
        self.sites: defaultdict[int, Site] = defaultdict(Site)
        # By a weight's id: how many operations read the layer's output directly.
        self.readers: defaultdict[int, int] = defaultdict(int)
        # By tensor: the first module that received it, and the time at which it did.
        self._received_by = WeakIdKeyDictionary()
        # By tensor: the id of the weight whose output it is, the time at which that was applied,
        # and whether it is the output itself and not a reshaped, normalised or summed form of it.
        self._outputs = WeakIdKeyDictionary()
        # By tensor: the module that returned it, the time at which that module was entered, and
        # the entry in `_received_by` of the module's input.
        self._made_by = WeakIdKeyDictionary()
        self._entered: dict[nn.Module, int] = {}
        self._clock, self._is_routed = 0, False

    def on_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entered[module] = self._clock
        if (tensor := first_tensor(args, kwargs)) is not None:
            self._received_by.setdefault(tensor, (module, self._clock))

    def after_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        is_unary = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if is_unary and isinstance(output, Tensor) and args[0] in self._received_by:
            self._made_by[output] = module, self._entered[module], self._received_by[args[0]]

    def on_fused(self, operation: LayerCall) -> None:
        self._clock += 1
        site = self.sites[id(operation.weight)]
        site.calls, site.is_routed = site.calls + 1, self._is_routed
        site.is_pooled = operation.input.window is None and operation.input.tensor.ndim > 2

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, name = func(*args, **kwargs), getattr(func, "__name__", "")
        self._is_routed |= name in _ROUTING and args[0].is_floating_point()
        if not isinstance(output, Tensor):
            return output
        tensors = list(tensors_in((args, kwargs)))
        sources = [(tensor, self._outputs[tensor]) for tensor in tensors if tensor in self._outputs]
        self._outputs.pop(output, None)
        if output is next(iter(tensors), None) and name not in _KEEP_ORDER:
            self._received_by.pop(output, None)  # it was changed in place
            self._made_by.pop(output, None)
        for tensor, (key, time, is_raw) in sources:
            self.readers[key] += is_raw
            site = self.sites[key]
            if name in _KEEP_ORDER and tensor is tensors[0]:
                self._outputs[output] = key, time, False
            elif name == "batch_norm" and is_raw and not kwargs.get("training", True):
                self._note_norm(site, args[1], args[2], kwargs)
                self._outputs[output] = key, time, False
            elif name in _ADDITIONS and len(tensors) == 2 and not kwargs:
                other = tensors[1] if tensors[0] is tensor else tensors[0]
                if other.shape == tensor.shape and self._note_shortcut(site, other, time):
                    self._outputs[output] = key, time, False
            elif name in ("relu", "relu_"):
                site.is_rectified = self.readers[key] == 1
        if (operation := parse_call(name, args, kwargs)) is not None:
            self.on_fused(operation)
            self._outputs[output] = id(operation.weight), self._clock, True
        return output

    def _note_norm(self, site: Site, mean: Tensor, variance: Tensor, given: dict[str, Any]) -> None:
        scale = 1 if given["weight"] is None else given["weight"]
        site.running_mean = self._refs.get(id(mean))
        site.gain = scale * (variance.float() + given["eps"]).rsqrt()
        site.shift = (0 if given["bias"] is None else given["bias"]) - site.gain * mean

    def _note_shortcut(self, site: Site, added: Tensor, time: int) -> bool:
        """Record `added` as the shortcut if it predates the layer's call at `time`.

        Return whether it was recorded.
        """
        module, received = self._received_by.get(added, (None, time))
        projection = None
        if received >= time and added in self._made_by:
            projection, entered, (module, received) = self._made_by[added]
            if entered < time:  # we can only redo a projection that runs after the layer
                return False
        if received >= time or site.shortcut is not None:
            return False
        site.shortcut, site.projection = module, projection
        return True


def survey(
    model: nn.Module, tensors: Mapping[str, TensorRef], run: Callable[[], Any]
) -> defaultdict[int, Site]:
    """Return the site of each weight, by the weight's id. One that isn't used has an empty site."""
    surveyor = _Surveyor(tensors)
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.enter_context(
                module.register_forward_pre_hook(surveyor.on_module, with_kwargs=True)
            )
            stack.enter_context(
                module.register_forward_hook(surveyor.after_module, with_kwargs=True)
            )
        with surveyor:
            output = next(iter(predictions(run()).values()), None)
    # A running mean can stand in for a bias only if the BatchNorm is the only reader of the layer's
    # output, and no other layer feeds the same BatchNorm.
    means = [id(site.running_mean) for site in surveyor.sites.values()]
    for key, site in surveyor.sites.items():
        site.is_pooled &= output is not None and output.ndim == 2
        if site.running_mean is not None and (
            surveyor.readers[key] > 1 or means.count(id(site.running_mean)) > 1
        ):
            site.running_mean = None
    return surveyor.sites
