"""Measuring how much a pruning plan changes the model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.replay import Recording
from nni_compress.calibration.data import Calibration
from nni_compress.calibration.fast_layout import in_fast_layout
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import without_padding
from nni_compress.maskers.plan import Plan
from nni_compress.profiling.macs import counting_macs

_ENOUGH_MACS = 5e10  # enough work for one measurement: about 32 images for ResNet-18
_REFITTED = 3  # for an expensive model, the batches to refit on for each that is measured
_VOCABULARY = 1 << 13  # outputs that are wider than this are taken for a language model's logits


class ErrorMeter:
    """Compares a pruned model's outputs with the dense model's, on a few calibration batches.

    It takes at least one batch. Beyond that it takes at most a quarter of them, and fewer if the
    model is expensive to run.

    Attributes:
        remaining: Other batches, to refit on; a single batch serves both purposes. A refit
            looks better than it is on the samples that it was fitted to, and more so in late
            layers, which would mislead the search.
    """

    def __init__(self, model: nn.Module, calibration: Calibration) -> None:
        self._model, self._calibration = model, calibration
        batches = calibration.batches_on(device_of(model))
        self._recordings: list[Recording] = []
        # Order the batches by a golden-ratio sequence, so that the first few are spread over the
        # whole data set, however many are taken.
        spread = sorted(range(len(batches)), key=lambda index: (0.5 + index * 0.618) % 1)
        with evaluating(model), torch.no_grad():
            batches = in_fast_layout(batches, partial(calibration.run, model))
            with counting_macs(model) as macs:
                while not self._recordings or (
                    macs() < _ENOUGH_MACS and len(spread) > 3 * len(self._recordings) + 3
                ):
                    run = partial(self._outputs, batch=batches[spread.pop(0)])
                    self._recordings.append(Recording(model, run))
                is_costly = macs() >= _ENOUGH_MACS
            for recording in self._recordings:
                recording.check()
        remaining = sorted(spread[: _REFITTED * len(self._recordings)] if is_costly else spread)
        self.remaining = calibration.with_batches([batches[i] for i in remaining] or batches)
        self._weights = [
            list(map(_class_weights, each.outputs.values())) for each in self._recordings
        ]
        norms = [
            list(map(_squared_norm, each.outputs.values(), weights))
            for each, weights in zip(self._recordings, self._weights, strict=True)
        ]
        self._squared_norms = list(map(sum, zip(*norms, strict=True)))
        if not sum(self._squared_norms) < torch.inf:
            raise ConfigError(
                "the model's outputs contain NaN or infinity; look for them in the calibration "
                "data and in the weights"
            )
        if not any(self._squared_norms):
            raise ConfigError(
                "the model gives no floating-point output, or only zeros, so there is no error "
                "to measure; let forward=... return its scores"
            )

    def error(self, plan: Plan, changed: Iterable[str] = ()) -> float:
        """Return the squared error with the plan applied, relative to the dense outputs.

        Each output's squared error is divided by its squared norm, and the ratios are averaged.

        Args:
            changed: The names of the modules that the caller has changed in some other way.
        """
        modules = [place.module for ref in (*plan.masks, *plan.values) for place in ref.places]
        modules += map(self._model.get_submodule, changed)
        total = 0.0
        with torch.no_grad(), evaluating(self._model), _planned(plan):
            for recording, weights in zip(self._recordings, self._weights, strict=True):
                outputs, wanted = recording.rerun(modules).values(), recording.outputs.values()
                if [each.shape for each in outputs] != [each.shape for each in wanted]:
                    raise ConfigError(
                        "the shapes of the model's outputs depend on its weights, so they can't "
                        "be compared; let forward=... return its raw scores"
                    )
                errors = map(_squared_norm, map(torch.sub, outputs, wanted), weights)
                total += sum(
                    e / norm for e, norm in zip(errors, self._squared_norms, strict=True) if norm
                )
        # This also turns NaN into 1e6, because `min` then returns its first argument.
        return min(1e6, total / len(self._squared_norms))

    def _outputs(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        named = predictions(self._calibration.run(model, batch))
        return {
            name: without_padding(_centred(name, t.float()), batch) for name, t in named.items()
        }


def _centred(name: str, output: Tensor) -> Tensor:
    """Subtract the mean over the classes from an output that may be logits.

    Only the differences between logits matter, and their mean can be far larger than those. We also
    centre a wide output of another name: if it isn't logits, centring changes it very little.
    """
    is_scores = output.ndim in (2, 3) and output.shape[-1] >= (2 if name == LOGITS else 10)
    return output - output.mean(-1, keepdim=True) if is_scores else output


def _class_weights(output: Tensor) -> Tensor | None:
    """Return the probabilities, for the logits of a vocabulary. Most of those never matter.

    The squared error that is weighted by them is twice the KL divergence, to second order.
    """
    return output.softmax(-1) if output.ndim in (2, 3) and output.shape[-1] > _VOCABULARY else None


def _squared_norm(values: Tensor, weights: Tensor | None) -> float:
    if weights is None:
        return float(values.square().sum())
    weighted = values * weights
    return float((torch.linalg.vecdot(weighted, values) - weighted.sum(-1).square()).abs().sum())


@contextmanager
def _planned(plan: Plan) -> Iterator[None]:
    """Apply the plan in place inside the block. This is safe because the model is our own copy."""
    results = {ref.tensor: plan.result(ref) for ref in {*plan.masks, *plan.values}}
    originals = {tensor: tensor.detach().clone() for tensor in results}
    try:
        for tensor, result in results.items():
            tensor.detach().copy_(result)
        yield
    finally:
        for tensor, original in originals.items():
            tensor.detach().copy_(original)
