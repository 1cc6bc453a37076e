"""How an example input or a batch calls a model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError

Forward = Callable[[nn.Module, Any], Any]
Loss = Callable[[Any, Any], Tensor]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def private_copy(batch: Any) -> Any:
    """A copy that a model may change. `deepcopy` alone would copy all that a slice is cut from."""
    return copy.deepcopy(batch, {id(t): t.detach().clone() for t in tensors_in(batch)})


def device_of(model: nn.Module) -> torch.device:
    """Where the model's inputs belong."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def to_device(value: Any, device: torch.device) -> Any:
    """Move nested tensors. A container that can move itself keeps its type."""
    if hasattr(value, "to"):
        return value.to(device)
    return map_tensors(lambda tensor: tensor.to(device), value)


def arguments(dummy_input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a `dummy_input` into positional and keyword arguments."""
    if isinstance(dummy_input, Tensor):
        return (dummy_input,), {}
    if isinstance(dummy_input, Mapping):
        return (), dict(dummy_input)
    is_shape = isinstance(dummy_input, Sequence) and all(type(n) is int for n in dummy_input)
    if isinstance(dummy_input, tuple | list) and not is_shape:
        return tuple(dummy_input), {}
    raise ConfigError(
        f"dummy_input is {dummy_input!r:.60}, but must be a tensor, a tuple of positional "
        "arguments or a mapping of keyword arguments, such as torch.randn(1, 3, 224, 224)"
    )


Example = tuple[tuple[Any, ...], dict[str, Any]]


def fresh_example(model: nn.Module, dummy_input: Any) -> Example:
    """A copy of the input on the model's device, which the model may change in place."""
    device = device_of(model)
    example: Example = map_tensors(
        lambda t: t.detach().to(device, copy=True), arguments(dummy_input)
    )
    return example


def run_example(model: nn.Module, example: Example) -> Any:
    """Call the model without gradients. A failure is put down to the `dummy_input`."""
    args, kwargs = example
    try:
        with torch.no_grad():
            return model(*args, **kwargs)
    except ConfigError:
        raise
    except Exception as error:
        hint = (
            "; leave any labels out of it" if len(args) > 1 and "positional" in str(error) else ""
        )
        raise ConfigError(
            f"the model fails on dummy_input with {type(error).__name__}: {error}{hint}"
        ) from error


def default_forward(dummy_input: Any = None) -> Forward:
    """Call a model on a tensor, on a mapping's items, or on a sequence's leading items.

    A sequence gives as many items as `dummy_input` has positional arguments, or else one. The
    rest, such as labels, are left out.
    """
    leading = 1 if dummy_input is None else max(1, len(arguments(dummy_input)[0]))

    def forward(model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, Tensor):
            return model(batch)
        if isinstance(batch, Mapping):
            return model(**batch)
        if isinstance(batch, tuple | list) and batch:
            return model(**batch[0]) if isinstance(batch[0], Mapping) else model(*batch[:leading])
        raise ConfigError(
            f"a batch is {batch!r:.60}, but must be a tensor, a mapping or a sequence; "
            "for anything else pass forward=lambda model, batch: ..."
        )

    return forward


def check_batches(calibration: Any) -> None:
    """Refuse a single batch where an iterable of batches belongs."""
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ConfigError(
            f"calibration is a {type(calibration).__name__}, but must be an iterable of batches, "
            "such as a DataLoader; put a single batch in a list"
        )


def listed_batches(calibration: Any) -> list[Any]:
    """The batches in a list, for reading them more than once."""
    check_batches(calibration)
    require_batches(len(held := list(calibration)))
    return held


def require_batches(count: int) -> None:
    if not count:
        raise ConfigError("calibration gave no batches; pass at least one")
