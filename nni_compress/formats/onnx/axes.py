"""Finding the axes of a model's inputs that can have other sizes, by running the model on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from nni_compress.errors import ConfigError, suggest
from nni_compress.execution.batches import Forward
from nni_compress.formats.spec import ExportSpec, Tensors, function_of, named_inputs, resized

DynamicAxes = str | Mapping[str, Mapping[int, str] | Sequence[int]] | None

BATCH = "batch"
LARGE = 67  # more than the sizes at which code usually starts to work in chunks
_STRIDE = 32  # most image models take any multiple of this
_MAX_ELEMENTS = 1 << 22  # in the inputs of a check, unless the example is nearly as large
_MAX_TRIES = 24  # ways to combine the inputs' dimensions into one axis

_Dim = tuple[str, int]  # an input's name, and one of its dimensions


def spec_of(
    model: nn.Module, example: Any, dynamic_axes: DynamicAxes, forward: Forward | None
) -> ExportSpec:
    """Describe a model whose file has the inputs of `example`."""
    inputs, dims = named_inputs(example), dict[_Dim, str]()
    spec = ExportSpec(
        model, function_of(model, example, forward), partial(resized, inputs, dims), dims
    )
    if dynamic_axes == "auto":
        _discover(spec, inputs, dims)
    else:
        dims.update(_as_named(dynamic_axes, inputs))
    for (name, dim), axis in dims.items():
        if spec.sizes.setdefault(axis, inputs[name].shape[dim]) != inputs[name].shape[dim]:
            raise ConfigError(f"dynamic_axes gives the name {axis!r} to axes of different sizes")
    for axis, size in spec.sizes.items():
        elements = sum(inputs[name].numel() for (name, _), each in dims.items() if each == axis)
        spec.trials[axis] = _other_sizes(size, _MAX_ELEMENTS * size // max(1, elements))
    return spec


def _other_sizes(size: int, affordable: int) -> list[int]:
    """Return the sizes to check an axis at. Those that the model refuses are skipped later."""
    large = LARGE if size < _STRIDE else 2 * size + _STRIDE
    larger = {min(each, max(affordable, 2 * size)) for each in (size + _STRIDE, large)}
    return sorted({1, 2, max(1, size // 2), max(3, size + 1), *larger} - {size})


def _as_named(dynamic_axes: DynamicAxes, inputs: Tensors) -> dict[_Dim, str]:
    usage = 'dynamic_axes must be "auto", None, or such as {"input": {0: "batch"}}'
    if not isinstance(dynamic_axes, Mapping | None):
        raise ConfigError(f"{usage}, and is {dynamic_axes!r:.60}")
    dims = {}
    for name, axes in (dynamic_axes or {}).items():
        if name not in inputs:
            raise ConfigError(f"dynamic_axes: there is no input {name!r}; {suggest(name, inputs)}")
        if not isinstance(axes, Mapping | list | tuple):
            raise ConfigError(f"{usage}, and has {axes!r:.60} for {name!r}")
        for dim in axes:
            if not isinstance(dim, int) or not -inputs[name].ndim <= dim < inputs[name].ndim:
                raise ConfigError(f"dynamic_axes: {name!r} has no dimension {dim!r}")
            axis = axes[dim] if isinstance(axes, Mapping) else f"{name}_{dim}" if dim else BATCH
            dims[name, dim % inputs[name].ndim] = str(axis)
    return dims


def _discover(spec: ExportSpec, inputs: Tensors, dims: dict[_Dim, str]) -> None:
    """Fill in `dims` with each set of dimensions that the model lets grow or shrink together."""
    for name, tensor in inputs.items():
        for dim, size in enumerate(tensor.shape):
            if (name, dim) in dims or not size:
                continue
            axis = _name_of_axis(spec.model, name, dim, tensor)
            if axis in dims.values():
                axis = f"{name}_{dim}"
            # One more wouldn't tell: a stride may round it away.
            others = [2 * size + 1] if size < 8 else [2 * size, size // 2]
            for group in _groups((name, dim), inputs, dims, is_batch=axis == BATCH):
                trial = dict.fromkeys(group, axis)
                if any(spec.attempt(resized(inputs, trial, {axis: n})) for n in others):
                    dims.update(trial)
                    break


def _groups(
    first: _Dim, inputs: Tensors, taken: Mapping[_Dim, str], *, is_batch: bool
) -> Iterator[list[_Dim]]:
    """Yield the sets of equally long dimensions that may be one axis, the likeliest first.

    A model may run although two dimensions that belong together differ, through broadcasting or a
    reshape. So a batch, a size of 1 and a mask are first tried together with all that fits them.
    """
    size, choices = inputs[first[0]].shape[first[1]], []
    for name, tensor in inputs.items():
        fits = [(name, d) for d, n in enumerate(tensor.shape) if n == size]
        fits = sorted((d for d in fits if d not in taken), key=lambda d: d[1] != first[1])
        square = [fits] if len(fits) > 1 else []
        if name == first[0]:
            choices.append([[first], *square])
            continue
        is_own_mask = "mask" in name and ("decoder" in name) == ("decoder" in first[0])
        joined = [*([each] for each in fits), *square]
        choices.append([*joined, []] if is_batch or size == 1 or is_own_mask else [[], *joined])
    combinations = itertools.product(*choices)
    everything = tuple(next((each for each in options if each), []) for options in choices)
    likeliest = [*itertools.islice(combinations, _MAX_TRIES)]
    for combination in likeliest + [everything] * (everything not in likeliest):
        yield [dim for part in combination for dim in part]


def _name_of_axis(model: nn.Module, name: str, dim: int, tensor: Tensor) -> str:
    """Name an axis by the usual layouts. Our check doesn't depend on that guess."""
    usual = [BATCH, "sequence", "length"]
    if tensor.ndim == 3 and any(not getattr(m, "batch_first", True) for m in model.modules()):
        usual = ["sequence", BATCH, "length"]
    elif tensor.ndim > 3 or (tensor.ndim == 3 and len(tensor) == 3 and _takes_images(model)):
        usual = [BATCH, *["depth"] * (tensor.ndim - 3), "height", "width"]
    if usual[dim] == "sequence" and name.startswith("decoder"):
        return "decoder_sequence"
    return usual[dim]


def _takes_images(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())
