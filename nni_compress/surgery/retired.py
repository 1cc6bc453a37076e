"""Stopping an optimizer that still holds parameters which an edit has taken out of the model."""

from __future__ import annotations

from torch import nn

from nni_compress.execution import steps


def retire(parameters: list[nn.Parameter]) -> None:
    """Make any optimizer step on one of these parameters raise, for as long as they live."""
    if parameters:
        watch = _Watch()
        for parameter in parameters:
            vars(parameter)["_retired"] = watch  # listeners are held weakly, so this keeps it alive
        steps.listen(watch)


class _Watch(steps.StepListener):
    def before_update(self, step: steps.Step) -> None:
        held = (p for group in step.optimizer.param_groups for p in group["params"])
        if any(vars(parameter).get("_retired") is self for parameter in held):
            raise RuntimeError(
                "this optimizer holds parameters from before the model was shrunk or loaded, so it "
                "would train nothing; make a new one from model.parameters()"
            )
