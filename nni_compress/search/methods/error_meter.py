"""Measuring how much a change to the weights changes the model's outputs, or estimating it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.backward import backward_by_block
from nni_compress.blockwise.replay import Recording
from nni_compress.calibration.data import Calibration
from nni_compress.calibration.fast_layout import in_fast_layout
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import structural_copy
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import without_padding
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.routers import find_mixtures, skipping_masked_experts
from nni_compress.maskers.plan import Plan
from nni_compress.profiling.gradients import (
    Gradients,
    Sample,
    Spotter,
    random_vectors,
    spilling_activations,
)
from nni_compress.profiling.macs import counting_macs

_ENOUGH_MACS = 5e10  # enough work for one measurement: about 32 images for ResNet-18
_REFITTED = 3  # for an expensive model, the batches to refit on for each that is measured
_VOCABULARY = 1 << 13  # outputs that are wider than this are taken for a language model's logits
_ENOUGH_DRAWS, _MOST_VECTORS = 64, 4  # a model with few rows of outputs gets several vectors

_FEWEST_TRIALS, _MOST_TRIALS = 2, 8
_CHEAP_MACS, _MOST_CHEAP_TRIALS = 3e11, 48  # a few seconds

# Takes a copy of the model, a batch, and a zero by which the pass differentiates. Its context
# surrounds the forward pass.
Watch = Callable[[nn.Module, Sample, Tensor], AbstractContextManager[None]]


class ErrorMeter:
    """Compares a pruned model's outputs with the dense model's, on a few calibration batches.

    It takes at least one batch. Beyond that it takes at most a quarter of them, and fewer if the
    model is expensive to run.

    Args:
        model: Its tensors are swapped during a trial, but never written to.
        on_disk: The user's model, if `model` only reads its blocks from that. No trials are made.

    Attributes:
        remaining: Other batches, to refit on; a single batch serves both purposes. A refit
            looks better than it is on the samples that it was fitted to, and more so in late
            layers, which would mislead the search.
        trials: How many a method may make, so that they cost about half a pass over all batches.
        most_trials: As many, or for a small model more, to check the cuts that a pruner will make.
        trust: The random terms that an estimate averages, as a share of those that it needs.
        token_weights: Those of the `remaining` batches, once a method has needed them.
        wanted: The weights that the next backward pass sights, besides those that are asked for.
        watches: They are carried out during the next backward pass.
    """

    def __init__(
        self, model: nn.Module, calibration: Calibration, on_disk: nn.Module | None = None
    ) -> None:
        self.model, self._calibration, self._on_disk = model, calibration, on_disk
        self._routers = [mixture.router for mixture in find_mixtures(model)]
        batches = calibration.batches_on(device_of(model))
        self._batches: list[Any] = []
        self._is_pooled = True  # whether each sample has one row of outputs, and not one a token
        self._recordings: list[Recording] = []
        self._known: tuple[Collection[str], Gradients | None] | None = None
        # Order the batches by a golden-ratio sequence, so that the first few are spread over the
        # whole data set, however many are taken.
        spread = sorted(range(len(batches)), key=lambda index: (0.5 + index * 0.618) % 1)
        with evaluating(model), torch.no_grad():
            batches = in_fast_layout(batches, partial(calibration.run, model))
            with counting_macs(model) as macs:
                while not self._recordings or (
                    macs() < _ENOUGH_MACS and len(spread) > 3 * len(self._recordings) + 3
                ):
                    self._batches.append(batches[spread.pop(0)])
                    run = partial(self._outputs, batch=self._batches[-1])
                    self._recordings.append(Recording(model, run))
                is_costly = (work := macs()) >= _ENOUGH_MACS
            for recording in self._recordings if self.makes_trials else ():
                recording.check()
        remaining = sorted(spread[: _REFITTED * len(self._recordings)] if is_costly else spread)
        self.remaining = calibration.with_batches([batches[i] for i in remaining] or batches)
        self.trials = min(max(len(batches) // len(self._batches), _FEWEST_TRIALS), _MOST_TRIALS)
        rows = sum(_rows(each.outputs.values()) for each in self._recordings)
        vectors = min(_MOST_VECTORS, -(-_ENOUGH_DRAWS // rows), max(2, self.trials // 2))
        self._vectors = vectors if self.makes_trials else 1
        self.trust = min(1, rows * self._vectors / _ENOUGH_DRAWS)
        self.most_trials = max(self.trials, min(int(_CHEAP_MACS / (work + 1)), _MOST_CHEAP_TRIALS))
        self.token_weights: list[dict[int, Tensor]] = []
        self.wanted: set[str] = set()
        self.watches: list[Watch] = []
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

    @property
    def makes_trials(self) -> bool:
        return self._on_disk is None

    def error(self, plan: Plan, changed: Iterable[str] = ()) -> float:
        """Make a trial, and return the squared error with the plan, relative to the dense outputs.

        Each output's squared error is divided by its squared norm, and the ratios are averaged.

        Args:
            changed: The names of the modules that the caller has changed in some other way.
        """
        modules = [place.module for ref in (*plan.masks, *plan.values) for place in ref.places]
        modules += map(self.model.get_submodule, changed)
        total = 0.0
        with torch.no_grad(), evaluating(self.model), _planned(plan):
            for recording, weights in zip(self._recordings, self._weights, strict=True):
                with skipping_masked_experts(self._routers):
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

    def gradients(self, names: Collection[str]) -> Gradients | None:
        """Return the sightings of these weights, or None if the model has no gradients."""
        if self._known is None or not set(names) <= set(self._known[0]):
            gradients, names, self.wanted = Gradients(), {*names, *self.wanted}, set()

            @contextmanager
            def spot(by_id: Mapping[int, str], sample: Sample) -> Iterator[Tensor]:
                wanted = {key: name for key, name in by_id.items() if name in names}
                with (spotter := Spotter(gradients, wanted, sample)):
                    yield spotter.zero

            for index in range(len(self._batches)) if self._on_disk is not None else ():
                self._send_back_by_block(index, spot)
            is_found = self._on_disk is not None or self._send_back(spot)
            self._known, self.watches = (names, gradients if is_found else None), []
        return self._known[1]

    def _send_back(self, spot: Callable[..., AbstractContextManager[Tensor]]) -> bool:
        """Send random vectors back through a copy, and tell whether the model has gradients."""
        twin, generator = structural_copy(self.model), torch.Generator().manual_seed(0)
        for module in list(twin.requires_grad_(False).modules()):
            adapter_for(module).expose_products(twin)
        names = {id(ref.tensor): ref.name for ref in index_tensors(twin).values()}
        for index, batch in enumerate(self._batches):
            try:
                with evaluating(twin), unfused_attention(), torch.enable_grad():
                    with spot(names, sample := self._sample(index)) as zero, ExitStack() as stack:
                        stack.enter_context(spilling_activations(twin))
                        for watch in self.watches:
                            stack.enter_context(watch(twin, sample, zero))
                        outputs = list(self._outputs(twin, batch).values())
                    for _ in range(self._vectors):
                        mix = self._along_vectors(outputs, index, generator)
                        (slope,) = torch.autograd.grad(mix, zero, retain_graph=True)
            except (RuntimeError, ConfigError):  # not every model has gradients in eval mode
                return False
            if not slope.isfinite():
                return False
        return True

    def _send_back_by_block(self, index: int, watch: Callable[..., Any]) -> None:
        model = self._on_disk
        assert model is not None
        name, sample = next(iter(self._recordings[index].outputs)), self._sample(index)

        @torch.enable_grad()
        def gradient_at(output: Tensor, batch: Any) -> Tensor:
            judged = _judged(name, output.requires_grad_(), batch)
            total = self._along_vectors([judged], index, torch.Generator().manual_seed(index))
            return torch.autograd.grad(total, output)[0]

        data = self._calibration.with_batches([self._batches[index]])
        for _ in backward_by_block(model, data, gradient_at, lambda names, _: watch(names, sample)):
            pass

    def _sample(self, index: int) -> Sample:
        rows = _rows(self._recordings[index].outputs.values())
        return Sample(index, rows if self._is_pooled else None)

    def _along_vectors(
        self, outputs: Sequence[Tensor], index: int, generator: torch.Generator
    ) -> Tensor:
        """Return a random mix of the outputs, whose mean square change is what `error` measures."""
        triples = zip(outputs, self._weights[index], self._squared_norms, strict=False)
        terms = [
            (output * random_vectors(output, weights, generator)).sum() / norm**0.5
            for output, weights, norm in triples
            if norm
        ]
        return torch.stack(terms).sum() / len(self._squared_norms) ** 0.5  # type: ignore[no-any-return]

    def _outputs(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        named = predictions(self._calibration.run(model, batch))
        self._is_pooled &= all(each.ndim <= 2 for each in named.values())
        return {name: _judged(name, output, batch) for name, output in named.items()}


def _rows(outputs: Iterable[Tensor]) -> int:
    first = torch.atleast_1d(next(iter(outputs)))
    return max(1, first.shape[:-1].numel() if first.ndim > 1 else len(first))


def _judged(name: str, output: Tensor, batch: Any) -> Tensor:
    return without_padding(_centred(name, output.float()), batch)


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
    """Give the tensors other memory inside the block, since theirs is the user's model's."""
    results = {ref.tensor: plan.result(ref) for ref in {*plan.masks, *plan.values}}
    originals = {tensor: tensor.data for tensor in results}
    try:
        for tensor, result in results.items():
            tensor.data = torch.empty_like(tensor).copy_(result)
        yield
    finally:
        for tensor, original in originals.items():
            tensor.data = original
