"""Build torch's optimizers and learning-rate schedulers from an experiment's `train:` settings."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from nni_compress.config import values
from nni_compress.errors import ConfigError, suggest, warn
from nni_compress.experiment.reading import user_code

_BY_STEP = ("onecyclelr", "cycliclr")


def make_optimizer(model: nn.Module, spec: Mapping[str, Any]) -> Optimizer:
    """Build the optimizer that `spec` names, for the model's trainable parameters."""
    arguments = dict(spec)
    kind = _find(arguments.pop("name"), torch.optim, Optimizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if kind.__name__ == "Muon" and any(parameter.ndim != 2 for parameter in trained):
        warn("Muon trains only matrices, so the model's other parameters stay as they are")
        trained = [parameter for parameter in trained if parameter.ndim == 2]
    optimizer: Optimizer = _build(kind, arguments, trained)
    return optimizer


def steps_per_batch(spec: Mapping[str, Any]) -> bool:
    """Return whether the scheduler advances after each optimizer step, rather than each epoch."""
    interval = spec.get("interval", "step" if spec["name"].lower() in _BY_STEP else "epoch")
    return bool(
        values.check(interval, values.one_of(["step", "epoch"]), "interval", name="'interval'")
        == "step"
    )


def make_scheduler(optimizer: Optimizer, spec: Mapping[str, Any], length: int | None) -> Any:
    """Build the learning-rate scheduler that `spec` names.

    Args:
        length: How many times the scheduler will advance, or None if that is unknown. It is the
            default for `T_max` and `total_steps`.
    """
    arguments = {key: value for key, value in spec.items() if key not in ("name", "interval")}
    kind = _find(spec["name"], lr_scheduler, lr_scheduler.LRScheduler)
    if "lr_lambda" in arguments:
        arguments["lr_lambda"] = user_code.import_function(arguments["lr_lambda"])
    if "schedulers" in arguments:
        parts = arguments["schedulers"]
        arguments["schedulers"] = [make_scheduler(optimizer, part, length) for part in parts]
    defaults = {"optimizer": optimizer, "max_lr": optimizer.defaults["lr"]}
    defaults |= {"T_max": length, "total_steps": length} if length else {}
    taken = {key: defaults[key] for key in inspect.signature(kind).parameters if key in defaults}
    return _build(kind, taken | arguments)


def _find(name: str, module: ModuleType, base: type) -> type:
    """Return the subclass of `base` in `module` that is called `name`, ignoring case."""
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    for key, value in classes.items():
        if key.lower() == name.lower():
            return value
    raise ConfigError(
        f"{module.__name__} has no {name!r}; {suggest(name, classes)}", path=("name",)
    )


def _build(kind: type, arguments: Mapping[str, Any], *first: Any) -> Any:
    """Return `kind(*first, **arguments)`, and raise a `ConfigError` if it rejects the arguments."""
    try:
        return user_code.call(kind, kind.__name__, *first, arguments=arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        given = {key: value for key, value in arguments.items() if key != "optimizer"}
        raise ConfigError(f"can't make {kind.__name__} with {given}: {error}") from None
