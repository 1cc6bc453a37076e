import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nni_compress import ConfigError
from nni_compress.experiment.models.fit import check_fit
from nni_compress.training.task import Task, accuracy

TASK = Task("accuracy", accuracy, higher_is_better=True)


@pytest.mark.parametrize("softness", [None, 0.0, 0.3])
@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 4), 1), ((6, 3), 1), ((2, 5, 3), 2), ((2, 3, 5), 1), ((2, 3, 4, 4), 1)]
)
def test_class_probabilities_count_as_their_classes_do(shape, axis, softness):
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    classes = logits.roll(1, 0).argmax(axis)
    classes[0] = logits.argmax(axis)[0]
    labels = F.one_hot(classes, shape[axis]).movedim(-1, axis)
    if softness is not None:
        labels = labels * (1 - softness) + softness / shape[axis]
    check_fit(nn.Identity(), TASK, (logits, labels), None)
    expected = (logits.argmax(axis) == classes).double().mean().item()
    assert accuracy(nn.Identity(), [(logits, labels)]) == pytest.approx(expected)
    loss = TASK.loss(logits, (logits, classes), label_smoothing=softness or 0)
    torch.testing.assert_close(TASK.loss(logits, (logits, labels)), loss)


@pytest.mark.parametrize("labels", [torch.ones(3, 3, dtype=torch.long), torch.full((3, 3), 0.5)])
def test_accuracy_refuses_several_labels_for_a_sample(labels):
    with pytest.raises(ConfigError, match="set a `metric`"):
        accuracy(nn.Identity(), [(torch.randn(3, 3), labels)])


def test_a_negative_token_is_named_before_it_is_looked_up():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten())
    with pytest.raises(ConfigError, match="asks '0' for row -100"):
        check_fit(model, TASK, (torch.tensor([[1, -100]]), torch.tensor([0])), None)
