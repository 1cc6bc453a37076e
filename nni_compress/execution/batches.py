"""Calling a model on a `dummy_input` or on a batch.

A model's *inputs* are a tensor, a sequence of positional arguments, or a mapping of keyword
arguments. A `dummy_input` has that form. A *batch* holds the inputs, and perhaps labels as well.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.offloading import is_offloaded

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
    """Yield each tensor in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    return next(tensors_in((args, kwargs)), None)


def private_copy(batch: Any) -> Any:
    """Return a copy of a batch that the model may change in place.

    `deepcopy` alone would copy the whole storage of a tensor that is a slice of a larger one.
    """
    return copy.deepcopy(batch, {id(t): t.detach().clone() for t in tensors_in(batch)})


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first tensor, where its inputs belong."""
    tensors = chain(model.parameters(), model.buffers())
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    # An offloaded model moves its inputs by itself.
    return torch.device("cpu") if device.type == "meta" and is_offloaded(model) else device


def to_device(value: Any, device: torch.device) -> Any:
    """Move nested tensors. A container that can move itself keeps its type."""
    if hasattr(value, "to"):
        return value.to(device)
    return map_tensors(lambda tensor: tensor.to(device), value)


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a model's inputs into positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def call_model(model: nn.Module, inputs: Any) -> Any:
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def check_dummy_input(dummy_input: Any) -> None:
    """Refuse what can't be a model's inputs. The usual mistake is to pass a shape."""
    is_shape = isinstance(dummy_input, tuple | list) and all(type(n) is int for n in dummy_input)
    if is_shape or not isinstance(dummy_input, Tensor | Mapping | tuple | list):
        raise ConfigError(
            f"dummy_input is {dummy_input!r:.60}, but must be a tensor, a tuple of positional "
            "arguments or a mapping of keyword arguments, such as torch.randn(1, 3, 224, 224)"
        )


def fresh_example(model: nn.Module, dummy_input: Any) -> Any:
    """Copy a `dummy_input` to the model's device. The model may change the copy in place."""
    check_dummy_input(dummy_input)
    device = device_of(model)
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), dummy_input)


def run_example(model: nn.Module, example: Any, forward: Forward | None = None) -> Any:
    """Call the model without gradients, and report any failure as a fault of the `dummy_input`."""
    try:
        with torch.no_grad():
            return (forward or call_model)(model, example)
    except ConfigError:
        raise
    except Exception as error:
        message = f"the model fails on dummy_input with {type(error).__name__}: {error}"
        if len(arguments(example)[0]) > 1 and "positional" in str(error):
            message += "; leave any labels out of it"
        elif isinstance(example, list):
            message += "; a list holds the model's arguments, so write ([...],) to pass it a list"
        raise ConfigError(message) from error


def inputs_of(batch: Any, dummy_input: Any = None) -> Any:
    """Return the model's inputs from a batch that may or may not have labels.

    A tensor or a mapping is the inputs. Of a sequence we take as many leading items as
    `dummy_input` has positional arguments, or else one.
    """
    example = arguments(dummy_input)[0] if dummy_input is not None else ()
    takes_mapping = bool(example) and isinstance(example[0], Mapping)
    if isinstance(batch, Tensor | Mapping):
        return (batch,) if takes_mapping else batch
    if not isinstance(batch, tuple | list) or not batch:
        raise ConfigError(
            f"a batch is {batch!r:.60}, but must be a tensor, a mapping or a sequence; "
            "for anything else pass forward=lambda model, batch: ..."
        )
    # The first item may hold all the inputs, as in `({"input_ids": ids}, labels)` or
    # `((image, text), labels)`. But a detector takes a list of images as one argument, so a
    # sequence is spread only if the example shows that the first argument is a tensor.
    first = batch[0]
    if isinstance(first, Mapping) and not takes_mapping:
        return first
    if isinstance(first, tuple | list) and example and isinstance(example[0], Tensor):
        return first
    return batch[: max(1, len(example))]


def split_labels(batch: Any) -> tuple[Any, Tensor]:
    """Return the inputs and the labels of a batch that must have labels."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[-1], Tensor):
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    raise ConfigError(
        f"a batch is a {type(batch).__name__} without labels; it must be (inputs, labels), or a "
        "mapping of the model's keyword arguments and 'labels'"
    )
