"""Calibration, search and experiments read a batch and a model's outputs in one way."""

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.execution.outputs import predictions
from nni_compress.training.distillation import distillation_loss, kd_loss
from nni_compress.training.task import accuracy
from tests.support import assert_same, linear

X, Y, LABELS = torch.tensor([[1.0, 8.0]]), torch.tensor([[0.0, 0.5]]), torch.tensor([0])


class Takes(nn.Module):
    """Applies `fc` to the tensor that `pick` makes of its arguments."""

    def __init__(self, pick):
        super().__init__()
        self.fc, self.pick = linear([[2.0, 1.0]]).fc, pick

    def forward(self, *args, **kwargs):
        return self.fc(self.pick(*args, **kwargs))


@pytest.mark.parametrize(
    ("pick", "dummy_input", "batch"),
    [
        (lambda x: x, None, (X, LABELS)),
        (lambda x, y: x + y, (X, Y), (X, Y, LABELS)),
        (lambda x, y: x + y, (X, Y), ((X, Y), LABELS)),
        (lambda x, y: x + y, None, ({"x": X, "y": Y}, LABELS)),
        (lambda images: images[0], None, ([X, Y], LABELS)),
        (lambda images: images[0], ([X, Y],), ([X, Y], LABELS)),
        (lambda record: record["x"], ({"x": X},), {"x": X}),
        (lambda record: record["x"], ({"x": X},), ({"x": X}, LABELS)),
    ],
)
def test_a_batch_is_passed_in_the_form_of_the_dummy_input(pick, dummy_input, batch):
    model, config = Takes(pick), [{"op_names": ["fc"], "sparsity": 0.5}]
    nc.OneshotPruner(model, config, "wanda", dummy_input=dummy_input).compress([batch])
    assert model.fc.weight.tolist() == [[0, 1]]  # by magnitude alone the 2 would stay


def test_the_logits_are_found_by_name_wherever_they_stand():
    logits, hidden, loss = torch.randn(4, 3), torch.randn(4, 5), torch.tensor(1.0)
    assert predictions({"loss": loss, "hidden": hidden, "logits": logits}).keys() == {"logits"}
    assert predictions((loss, logits, LABELS)).keys() == {"1"}

    outputs, teacher = {"hidden": hidden, "logits": logits}, torch.randn(4, 3)
    assert_same(distillation_loss(outputs, teacher, None), kd_loss(logits, teacher))
    assert accuracy(lambda _: outputs, [(hidden, logits.argmax(1))]) == 1
    with pytest.raises(ValueError, match="none is called 'logits'"):
        accuracy(lambda _: (hidden, logits), [(hidden, logits.argmax(1))])
