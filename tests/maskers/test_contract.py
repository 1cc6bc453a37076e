"""What holds for every registered masker under every schedule. Registering one enrols it."""

import io

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.maskers.registry import MASKERS
from tests.support import (
    assert_same,
    cnn,
    cross_entropy,
    images,
    sgd,
    snapshot,
    traces_of_pruning,
    train,
)

EPOCHS = 4
GRADUAL = {"final_sparsity": 0.5, "end_epoch": 3}
SCHEDULES = {
    "oneshot": (nc.OneshotPruner, {"sparsity": 0.5}, {}),
    "global": (nc.OneshotPruner, {"sparsity": 0.5}, {"global_sort": True}),
    "epochs": (nc.AGPPruner, GRADUAL, {}),
    "steps": (nc.AGPPruner, {"final_sparsity": 0.5, "end_step": 9, "frequency": 2}, {}),
    "regrow": (nc.AGPPruner, GRADUAL, {"regrow": True}),
    "own": (nc.AGPPruner, {}, {"schedule": lambda epoch: min(0.5, epoch / 4)}),
    "lottery": (nc.LotteryTicketPruner, {"sparsity": 0.5, "prune_iterations": EPOCHS - 1}, {}),
}
# The documented table of what can't work: these must raise at construction, and no others may.
REFUSED = {"nearly_diagonal": set(SCHEDULES) - {"oneshot"}}
REFUSED |= {name: {"global"} for name in ("wanda", "sparsegpt", "refit")}


class Run:
    def __init__(self, masker, schedule, calibrated, seed=0):
        torch.manual_seed(seed)
        self.model = cnn()
        for norm in (self.model.bn1, self.model.bn2):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
        self.optimizer = sgd(self.model)
        kind, keys, arguments = SCHEDULES[schedule]
        self.pruner = kind(
            self.model,
            [{"op_types": ["default"], **keys}, {"op_names": ["fc"], "exclude": True}],
            optimizer=self.optimizer,
            pruning_algorithm=masker,
            statistics_batch_num=2,
            dummy_input=images()[0][0] if MASKERS[masker].planner_class.needs_groups else None,
            **arguments,
        )
        self.calibration = images(seed=9) if calibrated else None
        self.parts = self.model, self.optimizer, self.pruner

    def compress(self):
        return self.pruner.compress(self.calibration, loss=cross_entropy)

    def advance(self, steps):
        """Train through these of the 12 steps, three to an epoch."""
        for step in steps:
            if step % 3 == 0 and isinstance(self.pruner, nc.LotteryTicketPruner):
                self.pruner.prune_iteration_start()
            elif step % 3 == 0:
                self.pruner.update_epoch(step // 3)
            train(self.model, self.optimizer, images(1, seed=step))


def cases():
    for name, masker in MASKERS.items():
        for schedule in SCHEDULES.keys() - REFUSED.get(name, set()):
            for calibrated in (False, True) if masker.statistics else (False,):
                yield name, schedule, calibrated


@pytest.mark.parametrize(("masker", "schedule", "calibrated"), sorted(cases()))
class TestContract:
    def test_reaches_the_target_and_leaves_the_model_ordinary(self, masker, schedule, calibrated):
        run = Run(masker, schedule, calibrated)
        model, pruner = run.model, run.pruner
        before, parameters = snapshot(model), list(model.parameters())
        assert run.compress() is model

        previous = pruner.masks
        for step in range(3 * EPOCHS):
            run.advance([step])
            masks = pruner.masks
            if schedule != "regrow" or step == 3 * EPOCHS - 1:
                assert not any(model.get_parameter(n)[~mask].any() for n, mask in masks.items())
            if schedule != "regrow":
                assert not any((masks[n] & ~mask).any() for n, mask in previous.items())
            previous = masks

        wrappers = pruner.get_modules_wrapper()
        kept = [wrapper.weight_mask for wrapper in wrappers]
        if isinstance(pruner.masker, nc.StructuredWeightMasker):
            rows = [mask.reshape(len(mask), -1) for mask in kept]
            kept = [mask.any(1) for mask in rows]
            for wrapper, mask, filters in zip(wrappers, rows, kept, strict=True):
                # With a trace, a filter that stays also loses the inputs that the layer before it
                # no longer makes. Those are exactly the zeros that it may have.
                inputs = torch.ones_like(mask)
                if pruner.masker.planner.needs_groups and wrapper.name == "conv2":
                    inputs = kept[0].repeat_interleave(9).expand_as(mask)
                assert torch.equal(mask, filters[:, None] & inputs)
                assert torch.equal(wrapper.bias_mask, filters)
        pools = [torch.cat([k.flatten() for k in kept])] if schedule == "global" else kept
        if pruner.masker.planner.takes_sparsity:
            assert [int((~pool).sum()) for pool in pools] == [pool.numel() // 2 for pool in pools]

        pruner.finalize()
        assert traces_of_pruning(model) == []
        assert model.state_dict().keys() == before.keys()
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert model.fc.weight.any(1).all()
        assert all(parameter.isfinite().all() for parameter in parameters)

    def test_resumes_bit_for_bit(self, masker, schedule, calibrated):
        whole, files = Run(masker, schedule, calibrated), {1: io.BytesIO(), 4: io.BytesIO()}
        whole.compress()
        for step in range(3 * EPOCHS):
            if step in files:
                torch.save([part.state_dict() for part in whole.parts], files[step])
            whole.advance([step])

        for stop, file in files.items():
            resumed = Run(masker, schedule, calibrated, seed=1)
            resumed.compress()
            states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            for part, state in zip(resumed.parts, states, strict=True):
                part.load_state_dict(state)
            resumed.advance(range(stop, 3 * EPOCHS))

            assert_same(resumed.pruner.masks, whole.pruner.masks)
            assert_same(snapshot(resumed.model), snapshot(whole.model))
            assert resumed.pruner.report() == whole.pruner.report()


@pytest.mark.parametrize(
    ("masker", "schedule"), sorted((m, s) for m in REFUSED for s in REFUSED[m])
)
def test_what_cannot_work_raises_at_construction(masker, schedule):
    with pytest.raises(nc.ConfigError, match="can't|has no"):
        Run(masker, schedule, calibrated=False)


@pytest.mark.parametrize("masker", sorted(MASKERS))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtype_is_kept(masker, dtype):
    run = Run(masker, "oneshot", calibrated=True)
    run.model.to(dtype)
    run.calibration = [(inputs.to(dtype), labels) for inputs, labels in run.calibration]
    run.compress()
    run.pruner.finalize()
    assert {parameter.dtype for parameter in run.model.parameters()} == {dtype}
    assert run.pruner.report().sparsity >= 0.5
