"""Choosing the inputs on which a changed model is compared with the original.

An example can hide a fault. With one token, attention ignores its scores and a recurrent layer its
state. With equal tokens, it doesn't matter which of them is attended to.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import (
    arguments,
    fresh_example,
    map_tensors,
    run_example,
    tensors_in,
)
from nni_compress.execution.modes import evaluating
from nni_compress.execution.watching import Intercepting

# Runs a model on one input and returns its outputs. If the model fails, it raises `ConfigError`.
Probe = Callable[[nn.Module], Any]

_LENGTH = 5  # what an axis of size 1 is stretched to


def probe_of(example: Any) -> Probe:
    return lambda model: run_example(model, fresh_example(model, example))


def probe_of_batch(calibration: Calibration, batch: Any) -> Probe:
    @torch.no_grad()
    def run(model: nn.Module) -> Any:
        try:
            return calibration.run(model, batch)
        except Exception as error:
            raise ConfigError(f"the model fails on a calibration batch: {error}") from error

    return run


def path_of(probe: Probe, model: nn.Module) -> Hashable:
    """Return the operations that a model runs, and on which weights. No failure equals another."""
    steps = []

    def note(func: Any, args: Any, kwargs: Any) -> Any:
        weights = (id(t) for t in tensors_in((args, kwargs)) if isinstance(t, nn.Parameter))
        steps.append((getattr(func, "__name__", ""), *weights))
        return func(*args, **kwargs)

    try:
        with evaluating(model), Intercepting(note):
            probe(model)
    except ConfigError as error:
        return error
    return tuple(steps)


def with_noise(dummy_input: Any) -> Any:
    """Return the example to trace and to compare on.

    A constant first argument, such as `torch.zeros(...)`, is replaced by noise, because it would
    hide a mix-up of channels.
    """
    args, kwargs = arguments(dummy_input)
    first = next(iter((*args, *kwargs.values())), None)
    if not isinstance(first, Tensor) or not first.is_floating_point() or first.min() < first.max():
        return dummy_input
    noise = torch.rand(first.shape, generator=torch.Generator().manual_seed(0)).to(first)
    return (noise, *args[1:]) if args else kwargs | {next(iter(kwargs)): noise}


def varied_examples(model: nn.Module, example: Any) -> list[Any]:
    """Return longer and more varied forms of the example, where it needs them and they run."""
    short = {dim for tensor in tensors_in(example) for dim in _short_dims(tensor)}
    is_flat = any(t.ndim > 1 and _is_constant(t) and not _is_mask(t) for t in tensors_in(example))
    if not short and not is_flat:
        return []
    # An index beyond an embedding would end the process's use of a GPU.
    ids = min((m.num_embeddings for m in model.modules() if type(m) is nn.Embedding), default=1)
    whole = _varied(example, short, ids)
    if runs(model, whole):
        return [whole]
    choices: list[set[int]] = [{dim} for dim in sorted(short)] + ([set()] if is_flat else [])
    found = (_varied(example, dims, ids) for dims in choices if dims != short)
    return [each for each in found if runs(model, each)]


def has_one_token(example: Any) -> bool:
    """Tell whether the example seems to hold sequences of length 1."""
    return any(tensor.ndim in (2, 3) and tensor.shape[1] == 1 for tensor in tensors_in(example))


def _short_dims(tensor: Tensor) -> list[int]:
    """Return the dimensions of size 1 that may be a sequence. An image's batch isn't one."""
    return [dim for dim, size in enumerate(tensor.shape) if size == 1 and (dim or tensor.ndim < 4)]


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and bool((tensor == tensor.flatten()[0]).all())


def _is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool


def _varied(example: Any, dims: Container[int], ids: int) -> Any:
    """Stretch these dimensions where their size is 1, and fill in values that differ.

    Args:
        ids: A number of token ids that is safe for the model.
    """
    generator = torch.Generator().manual_seed(0)

    def stretch(tensor: Tensor) -> Tensor:
        grown = [dim for dim in _short_dims(tensor) if dim in dims]
        return tensor.repeat([_LENGTH if dim in grown else 1 for dim in range(tensor.ndim)])

    def vary(tensor: Tensor) -> Tensor:
        longer = stretch(tensor)
        is_fine = longer.shape == tensor.shape and not _is_constant(tensor)
        if is_fine or _is_mask(tensor) or tensor.ndim < 2:
            return longer
        if tensor.is_floating_point() or tensor.is_complex():
            return longer + torch.randn(longer.shape, generator=generator).to(tensor)
        limit = max(int(tensor.max()) + 1, ids)
        return torch.randint(limit, longer.shape, generator=generator).to(tensor)

    args, kwargs = arguments(example)
    named = {k: map_tensors(stretch if "mask" in k else vary, v) for k, v in kwargs.items()}
    return map_tensors(vary, args) if args else named


def runs(model: nn.Module, example: Any) -> bool:
    """Tell whether the model takes this example."""
    try:
        with evaluating(model), warnings.catch_warnings(action="ignore"):
            probe_of(example)(model)
    except ConfigError:
        return False
    return True
