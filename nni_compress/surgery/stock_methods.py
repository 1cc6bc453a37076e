"""Methods of a transformers model that would go wrong once we have changed the model.

Each is hidden by an attribute of the instance, which copies and pickles keep. Users' pickles name
the two functions here.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.layers.obstacles import is_quantized
from nni_compress.layers.pretrained import is_pretrained
from nni_compress.surgery import history


def refuse_saving(reason: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(f"save_pretrained would write a folder that loads as noise: {reason}")


def keep_ties(*args: Any, **kwargs: Any) -> None:
    """Tied layers share their quantised weight already, and transformers can't tie one."""


def folded_part(model: nn.Module) -> str | None:
    """Say what has been folded in a model, if anything. Its config would build that again."""
    for name, module in model.named_modules():
        if history.FOLDED_NORM.of(module):
            return f"the norm {name!r} was folded into the layer before it"
        if history.FOLDED_WEIGHT.of(module):
            return f"the weight norm of {name!r} was folded into its weight"
    return None


def _why_not_saved(model: nn.Module) -> str | None:
    if folded := folded_part(model):
        return f"{folded}; use {'export_pretrained, or ' * ('weight norm' in folded)}save and load"
    if is_quantized(model):
        return "the model is quantised; use export_pretrained, or save"
    if any(isinstance(module, DroppedBranch) for module in model.modules()):
        return "the model has lost half of a block; use export_pretrained, or save"
    return None


def update_stock_methods(model: nn.Module) -> None:
    """Hide those methods wherever they would go wrong now, and restore them elsewhere."""
    for part in filter(is_pretrained, model.modules()):
        own = vars(part)
        for name in ("save_pretrained", "tie_weights"):
            if getattr(own.get(name), "func", own.get(name)) in (refuse_saving, keep_ties):
                del own[name]
        if is_quantized(part):
            own["tie_weights"] = keep_ties
        if reason := _why_not_saved(part):
            own["save_pretrained"] = partial(refuse_saving, reason)
