"""Torch's optimizers and schedulers, from an experiment's `train:` settings."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from nni_compress.config import values
from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment import user_code
from nni_compress.training import task
from nni_compress.training.loop import Trainer

_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


def make_trainer(model: nn.Module, spec: Mapping[str, Any], steps_per_epoch: int | None) -> Trainer:
    def loss_of(model: nn.Module, batch: Any) -> Tensor:
        return task.loss(task.forward(model, batch), batch, spec.get("label_smoothing", 0.0))

    arguments = dict(spec["optimizer"])
    kind = _find(arguments.pop("name"), torch.optim, Optimizer)
    optimizer = _build(kind, [p for p in model.parameters() if p.requires_grad], arguments)
    if "scheduler" not in spec:
        return Trainer(model, loss_of, optimizer)

    arguments = dict(spec["scheduler"])
    kind = _find(arguments.pop("name"), lr_scheduler, lr_scheduler.LRScheduler)
    interval = arguments.pop("interval", "step" if issubclass(kind, _BY_STEP) else "epoch")
    by_step = values.check(interval, values.one_of(["step", "epoch"]), "'interval'") == "step"
    defaults = {"max_lr": optimizer.defaults["lr"]}
    if length := max(1, spec["epochs"]) * ((steps_per_epoch or 0) if by_step else 1):
        defaults |= {"T_max": length, "total_steps": length}
    taken = {key: defaults[key] for key in inspect.signature(kind).parameters if key in defaults}
    return Trainer(model, loss_of, optimizer, _build(kind, optimizer, taken | arguments), by_step)


def _find(name: str, module: ModuleType, base: type) -> type:
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    for key, value in classes.items():
        if key.lower() == name.lower():
            return value
    raise ConfigError(f"{module.__name__} has no {name!r}; {suggest(name, classes)}")


def _build(kind: type, first: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        return user_code.call(kind, kind.__name__, first, arguments=arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"can't make {kind.__name__} with {dict(arguments)}: {error}") from None
