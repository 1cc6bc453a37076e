import copy

import pytest
import torch

import nni_compress as nc
from tests import zoo
from tests.support import assert_same, cnn, default, images, mlp, snapshot


def test_batch_norm_is_re_estimated_and_nothing_else_changes():
    model, data = cnn(), images()
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    inputs = torch.cat([batch[0] for batch in data])
    assert nc.recover(model, iter(inputs.split(13))) is model
    torch.testing.assert_close(model.bn1.running_mean, model.conv1(inputs).mean((0, 2, 3)))
    assert (model.training, model.bn1.momentum) == (True, 0.1)
    assert_same(dict(model.named_parameters()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mlp", "gpt2"])
def test_distillation_comes_closer_to_the_teacher_and_keeps_the_zeros(name, dtype):
    teacher = (mlp() if name == "mlp" else zoo.build(name)).to(dtype).eval()
    draw = (
        (lambda: torch.randn(32, 8).to(dtype))
        if name == "mlp"
        else lambda: zoo.inputs_for(teacher, 8)
    )
    batches, fresh = [draw() for _ in range(8)], draw()
    model = nc.finalize(nc.LevelPruner(copy.deepcopy(teacher), default(0.7)).compress())
    before = snapshot(model)

    def distance():
        return (zoo.run(model, fresh) - zoo.run(teacher, fresh)).float().square().mean()

    start = distance()
    nc.recover(model, batches, teacher=teacher, steps=150)
    assert distance() < 0.9 * start
    assert_same(*({n: t == 0 for n, t in state.items()} for state in (snapshot(model), before)))
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_what_would_take_a_model_away_from_its_teacher_is_undone():
    teacher = cnn().eval()
    teacher.bn1.running_mean += 1  # as a refit does
    model = nc.recover(copy.deepcopy(teacher), images(5), teacher=teacher, steps=3)
    assert_same(model.state_dict(), teacher.state_dict())


@pytest.mark.parametrize(
    ("batches", "arguments", "message"),
    [
        ([], {}, "no batches"),
        (images(), {"steps": 5}, "both teacher"),
        ([torch.full((2, 4, 5, 5), torch.nan)], {}, "'bn1.running_mean' would become NaN"),
        (images(), {"teacher": cnn()[:-1], "steps": 5}, r"teacher's output is \[6, 16\]"),
    ],
)
def test_bad_input_changes_nothing(batches, arguments, message):
    model = cnn()
    before = snapshot(model)
    with pytest.raises(nc.ConfigError, match=message):
        nc.recover(model, batches, **arguments)
    assert_same(snapshot(model), before)
