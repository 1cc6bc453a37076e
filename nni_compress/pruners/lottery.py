"""Iterative pruning with rewinding."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from nni_compress.config import schedules, values
from nni_compress.config.entries import LOTTERY_KEYS, ConfigList, Entry
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import map_tensors
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import scored
from nni_compress.pruners.base import Pruner


class LotteryTicketPruner(Pruner):
    """Prunes in rounds, and rewinds the weights after each cut (Frankle and Carbin, 2019).

    Round 0 trains the dense model, and round `i` of `n` has the sparsity `1 - (1 - s)^(i/n)`:

        for _ in pruner.get_prune_iterations():
            pruner.prune_iteration_start()
            train(model)

    Here `s` is the final sparsity. Rewinding restores the state from when the pruner was created.
    The pruner also takes the keywords of `Pruner`, including `pruning_algorithm`.

    Args:
        optimizer: Rewound at each round.
        lr_scheduler: Rewound at each round.
        reset_weights: If False, the trained weights are kept, and only the optimizer and the
            scheduler are rewound.
    """

    config_keys: ClassVar = LOTTERY_KEYS

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        lr_scheduler: Any = None,
        reset_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        self.reset_weights: bool = values.check(reset_weights, values.FLAG, "reset_weights")
        if lr_scheduler is not None and not hasattr(lr_scheduler, "load_state_dict"):
            raise ConfigError(f"lr_scheduler is {lr_scheduler!r:.60}, which can't be rewound")
        self.lr_scheduler = lr_scheduler
        self._rounds = 0
        self._round = -1  # no round has begun
        super().__init__(model, config_list, optimizer, **kwargs)
        self._refuse_sharded()
        self._beginning = {
            name: _snapshot(part.state_dict()) for name, part in self._rewound().items()
        }

    def get_prune_iterations(self) -> range:
        """Return the rounds that haven't begun. At first they are 0 to `prune_iterations`."""
        return range(self._round + 1, self._rounds + 1)

    def prune_iteration_start(self) -> None:
        """Begin the next round: prune the model as the last round trained it, and then rewind."""
        self._check_not_finalized()
        if self._round == self._rounds:
            raise RuntimeError(f"all {self._rounds + 1} rounds have begun; call finalize()")
        updater = self._updater
        from_training = bool(self.masker.statistics) and updater.calibration is None
        has_statistics = all(map(updater.has_statistics, updater.scopes))
        if from_training and self._round >= 0 and not has_statistics:
            raise RuntimeError(
                f"round {self._round} left some layers without statistics; train in each round, "
                "or give compress() calibration batches"
            )
        self._refuse_sharded()
        if self._round == 0:
            # The ranks may have saved different initial weights, before DDP synchronised them.
            self._beginning = self._ranks.first(self._beginning)
        self._round += 1
        try:
            self.compress()
        except BaseException:
            self._round -= 1
            raise
        if self._round > 0:
            for name, part in self._rewound().items():
                part.load_state_dict(copy.deepcopy(self._beginning[name]))
        if from_training and self._round < self._rounds:
            updater.watcher.start(scored(updater.scopes))

    def compute_target_sparsity(self, config: Mapping[str, Any]) -> float:
        """Return the sparsity of the present round."""
        final = self._final_sparsity(config)
        return schedules.geometric(max(0, self._round), self._rounds, final)

    def state_dict(self) -> dict[str, Any]:
        """Return what `Pruner.state_dict` does, and also the round and the state to rewind to."""
        return super().state_dict() | {"round": self._round, "beginning": self._beginning}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the round that was under way. `get_prune_iterations` then gives the later ones."""
        stored = state.get("beginning") if isinstance(state, Mapping) else None
        if stored is not None and stored.keys() != self._beginning.keys():
            raise ConfigError(
                f"the state rewinds {sorted(stored)}, but this pruner {sorted(self._beginning)}; "
                "build the pruner as it was built then"
            )
        super().load_state_dict(state)
        self._round, self._beginning = state["round"], _snapshot(state["beginning"])

    def _refuse_sharded(self) -> None:
        refuse_sharded(self.model, "rewinding keeps a whole copy of it on each rank; use DDP")

    def _rewound(self) -> dict[str, Any]:
        """Return the objects that are rewound at each round, by name."""
        parts = {
            "model": self.model if self.reset_weights else None,
            "optimizer": self.optimizer,
            "lr_scheduler": self.lr_scheduler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _complete_entry(self, entry: Entry, masker: WeightMasker) -> Entry:
        if "prune_iterations" not in entry:
            raise ConfigError(
                "'prune_iterations' is missing; add the number of rounds that cut",
                path=("prune_iterations",),
            )
        if self._rounds not in (0, entry["prune_iterations"]):
            raise ConfigError(
                f"'prune_iterations' is {entry['prune_iterations']}, but {self._rounds} in an "
                "earlier entry; all layers rewind together, so make them equal",
                path=("prune_iterations",),
            )
        self._rounds = entry["prune_iterations"]
        return super()._complete_entry(entry, masker)


def _snapshot(state: Any) -> Any:
    """Copy a state, with its tensors on the CPU and its containers of the same types."""
    on_cpu: dict[int, Any] = {}
    map_tensors(lambda t: on_cpu.setdefault(id(t), t.detach().to("cpu", copy=True)), state)
    return copy.deepcopy(state, on_cpu)
