"""What the callbacks of all trainers share: a pruner that is made when training starts."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nni_compress.config import values
from nni_compress.config.entries import ConfigList
from nni_compress.config.resolve import SelectionError
from nni_compress.errors import ConfigError
from nni_compress.pruners.base import Pruner
from nni_compress.pruners.lottery import LotteryTicketPruner
from nni_compress.quantizers.qat import QATQuantizer


class PrunerDriver:
    """The base of `PruningCallback(pruner_class, config_list, ...)` for every trainer.

    Import it from `nni_compress.integrations.lightning` or `.transformers`.

    Args:
        pruner_class: Such as `AGPPruner`, or `QATQuantizer`.
        config_list: As for that class. Names are those of the model that the trainer is given.
        finalize: End pruning when training ends. With False the masks go on holding.
        **pruner_kwargs: For that class. `LotteryTicketPruner` also takes `epochs_per_round` (1).

    Attributes:
        pruner: The pruner or the quantizer. It is None until training starts.
    """

    def __init__(
        self,
        pruner_class: type[Pruner] | type[QATQuantizer],
        config_list: ConfigList,
        *,
        finalize: bool = True,
        **pruner_kwargs: Any,
    ) -> None:
        if not (isinstance(pruner_class, type) and issubclass(pruner_class, Pruner | QATQuantizer)):
            raise ConfigError(
                f"pruner_class is {pruner_class!r:.60}, but must be a pruner's class, such as "
                "AGPPruner; the callback makes the pruner itself"
            )
        if taken := sorted(pruner_kwargs.keys() & {"model", "optimizer", "lr_scheduler"}):
            raise ConfigError(f"the callback takes {taken[0]!r} from the trainer; leave it out")
        if pruner_kwargs.get("penalty"):
            raise ConfigError(
                "'penalty' acts before the cut, and the callback cuts when training starts; make "
                "a SlimPruner yourself, train, and then call its compress()"
            )
        self._is_lottery = issubclass(pruner_class, LotteryTicketPruner)
        length = pruner_kwargs.pop("epochs_per_round", 1) if self._is_lottery else 1
        self._epochs_per_round: int = values.check(length, values.integer(1), "epochs_per_round")
        self._finalizes: bool = values.check(finalize, values.FLAG, "finalize")
        self._class, self._arguments = pruner_class, pruner_kwargs
        self._config_list = copy.deepcopy(config_list)
        self.pruner: Pruner | QATQuantizer | None = None
        self._stored: Mapping[str, Any] | None = None  # the state, while no pruner is running
        self._check_arguments()

    def _check_arguments(self) -> None:
        """Find mistakes before training starts, by making a pruner for an empty model."""
        # A user's masker may look into the model in its constructor, and fail on the empty one.
        lacks_layers = suppress(SelectionError, AttributeError, LookupError, StopIteration)
        with lacks_layers, warnings.catch_warnings(action="ignore"):
            self._class(nn.Module(), self._config_list, optimizer=None, **self._arguments)

    def _begin(
        self, model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]
    ) -> None:
        """Make the pruner, and start it, or let it go on from the stored state."""
        arguments: dict[str, Any] = {"optimizer": optimizers[0] if len(optimizers) == 1 else None}
        if self._is_lottery:  # it rewinds its scheduler, so all else to rewind is passed as that
            others = [*schedulers] if len(optimizers) == 1 else [*optimizers, *schedulers]
            arguments["lr_scheduler"] = _Several(others)
        pruner = self._class(model, self._config_list, **arguments, **self._arguments)
        if self._stored is None:
            pruner.compress()
        else:
            pruner.load_state_dict(self._stored)
        self.pruner, self._stored = pruner, None

    def _begin_epoch(self, epoch: int) -> None:
        if isinstance(self.pruner, LotteryTicketPruner):
            for index in self.pruner.get_prune_iterations():
                if index * self._epochs_per_round <= epoch:
                    self.pruner.prune_iteration_start()
        elif isinstance(self.pruner, Pruner) and self.pruner.epoch != epoch:
            self.pruner.update_epoch(epoch)

    def _figures(self) -> dict[str, float]:
        """Return the share of zeros in all pruned tensors together, and in each."""
        if not isinstance(self.pruner, Pruner):
            return {}
        report = self.pruner.report()
        by_layer = {f"sparsity/{row.name}": row.zeros / max(1, row.weights) for row in report}
        return {"sparsity": report.sparsity} | by_layer

    def _state(self) -> dict[str, Any]:
        is_running = self._stored is None and self.pruner is not None
        return self.pruner.state_dict() if is_running else dict(self._stored or {})  # type: ignore[union-attr]

    def _end(self) -> None:
        if self.pruner is not None and self._finalizes and self._stored is None:
            self._stored = self.pruner.state_dict()  # for checkpoints that are saved afterwards
            self.pruner.finalize()


class _Several:
    """Optimizers and schedulers that are rewound as one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def state_dict(self) -> list[Any]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: Sequence[Any]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
