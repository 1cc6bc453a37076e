"""Finding the convolutions whose output must stay in torch's default memory format."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.modes import evaluating
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.surgery.check import blame
from nni_compress.surgery.probes import Probe


def settle_memory_format(model: nn.Module, probes: Sequence[Probe]) -> None:
    """Make sure that the quantised model runs.

    Its convolutions return their channels last, on which code such as `x.view(-1, 800)` fails.
    After each failure, the last of them that ran goes back to the default format.
    """
    ran: list[QuantizedWeight] = []
    with ExitStack() as stack, evaluating(model):
        for weight, places in places_of_weights(model).items():
            for place in places if weight.ndim > 2 else ():
                hook = place.module.register_forward_hook(lambda *_, w=weight: ran.append(w))
                stack.enter_context(hook)
        for probe in probes:
            while (error := _failure(model, probe)) is not None:
                weight = next((w for w in reversed(ran) if w.mode.channels_last), None)  # type: ignore[assignment]
                if weight is None:
                    raise ConfigError(
                        f"once quantised, {blame(error, model)}; exclude that layer in config_list"
                    ) from error
                weight.mode = replace(weight.mode, channels_last=False, outputs_uint8=False)


def _failure(model: nn.Module, probe: Probe) -> ConfigError | None:
    try:
        probe(model)
    except ConfigError as error:
        return error
    return None
