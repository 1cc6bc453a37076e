import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nni_compress as nc
from tests.support import (
    CONVS,
    assert_same,
    batches,
    cnn,
    cross_entropy,
    dead_filters,
    default,
    images,
    mlp,
    sgd,
    snapshot,
    train,
    zeros,
)

FC1 = [{"op_names": ["fc1"], "sparsity": 0.5}]
HALF = [CONVS | {"sparsity": 0.5}]


def forward_hooks(model):
    return sum(len(vars(module)["_forward_hooks"]) for module in model.modules())


def samples(pruner, name="fc1"):
    return int(pruner.wrapper(name).statistics["activations"]["samples"])


def live_tensor_bytes():
    gc.collect()
    return sum(o.nbytes for o in gc.get_objects() if type(o) is torch.Tensor and not o.is_sparse)


@pytest.mark.parametrize("masker", ["apoz", "taylorfo"])
def test_200_batches_take_the_memory_of_2_and_leave_no_hook(masker):
    model, data = cnn(), images(1)
    optimizer = sgd(model, lr=0.001)
    pruner = nc.OneshotPruner(model, HALF, masker, optimizer, statistics_batch_num=200)
    pruner.compress()
    train(model, optimizer, data * 2)
    after_two = live_tensor_bytes()
    train(model, optimizer, data * 197)
    assert live_tensor_bytes() <= after_two
    assert zeros(model.conv1.weight) == 0
    train(model, optimizer, data)
    assert (len(dead_filters(model.conv1.weight)), forward_hooks(model)) == (4, 0)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_validation_is_not_counted(with_gradients):
    model = mlp()
    optimizer = sgd(model)
    pruner = nc.ActivationAPoZRankFilterPruner(model, FC1, optimizer, "relu", 3)
    pruner.compress()
    for batch in batches():
        with torch.set_grad_enabled(with_gradients):
            model.eval()(torch.randn(100, 8))
        train(model.train(), optimizer, [batch])
    assert samples(pruner) == 18


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_counts_once(reentrant):
    model = mlp()
    optimizer = sgd(model)
    pruner = nc.ActivationAPoZRankFilterPruner(model, FC1, optimizer)
    pruner.compress()
    for _ in range(2):  # accumulated
        inputs = torch.randn(5, 8, requires_grad=True)
        checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()
    optimizer.step()
    assert samples(pruner) == 10


@pytest.mark.parametrize("masker", ["apoz", "taylorfo"])
def test_calibration_leaves_no_trace_and_works_on_a_frozen_model(masker):
    model = cnn().requires_grad_(False)
    model.bn2.eval()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.no_grad():
        nc.OneshotPruner(model, HALF, masker).compress(iter(images()), loss=cross_entropy)
    assert len(dead_filters(model.conv2.weight)) == 8
    assert_same(dict(model.named_buffers()), before)
    assert (model.bn1.training, model.bn2.training, forward_hooks(model)) == (True, False, 0)
    assert all(p.grad is None and not p.requires_grad for p in model.parameters())


def test_an_iterator_serves_every_update_of_a_schedule():
    model = mlp()
    config = [{"op_names": ["fc1"], "final_sparsity": 0.75, "end_epoch": 3}]
    pruner = nc.AGPPruner(model, config, None, "apoz")
    pruner.compress(batch for batch in batches())
    for epoch in (1, 2):
        pruner.update_epoch(epoch)
        assert samples(pruner) == 18
    assert len(dead_filters(model.fc1.weight)) == 12


def test_batches_call_the_model_as_the_dummy_input_does():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, a, b):
            return self.body(a + b)

    a, config = torch.randn(5, 8), [{"op_names": ["body.fc1"], "sparsity": 0.5}]
    for calibration, dummy_input, forward in [
        ([{"a": a, "b": a}], None, None),
        ([(a, a, "labels")], (a, a), None),
        (["anything"], None, lambda model, _: model(a, a)),
    ]:
        pruner = nc.ActivationAPoZRankFilterPruner(Pair(), config, dummy_input=dummy_input)
        pruner.compress(calibration, forward=forward)
        assert samples(pruner, "body.fc1") == 5


@pytest.mark.parametrize(
    ("calibration", "arguments", "message"),
    [
        ([], {}, "no batches"),
        (torch.randn(3, 8), {}, "put a single batch in a list"),
        (batches(), {}, "pass loss="),
        (["text"], {}, "pass forward="),
        (batches(), {"forward": lambda m, b: m.fc1(b[0]), "loss": cross_entropy}, "reached 'fc2'"),
    ],
)
def test_bad_calibration_changes_nothing(calibration, arguments, message):
    model = mlp()
    before = snapshot(model)
    pruner = nc.TaylorFOWeightFilterPruner(model, [{"op_names": ["fc*"], "sparsity": 0.5}])
    with pytest.raises(nc.ConfigError, match=message):
        pruner.compress(calibration, **arguments)
    assert_same(snapshot(model), before)
    pruner.compress(batches(), loss=cross_entropy)
    assert len(dead_filters(model.fc1.weight)) == 8


def test_a_masker_that_never_got_its_data_says_so(tmp_path):
    model = mlp()
    pruner = nc.ActivationAPoZRankFilterPruner(model, FC1)
    pruner.compress()
    for end in (lambda: pruner.export_model(tmp_path / "model.pt"), pruner.finalize):
        with pytest.warns(UserWarning, match="'fc1'.*waiting for statistics"):
            end()
    assert forward_hooks(model) == 0


def test_a_frozen_layer_has_no_gradient_to_wait_for():
    with pytest.raises(nc.ConfigError, match="'fc1' is frozen"):
        nc.TaylorFOWeightFilterPruner(mlp().requires_grad_(False), FC1).compress()


def test_a_step_that_saw_no_activation_is_an_error():
    model = mlp()
    nc.ActivationAPoZRankFilterPruner(model, FC1).compress()
    with pytest.raises(RuntimeError, match="saw no activation of 'fc1'"):
        sgd(model).step()


class Recording(nc.WeightMasker):
    class Inputs(nc.Statistic):
        observes = "inputs"

        def update(self, values):
            self.add(mean=values.mean(0))

    class Outputs(Inputs):
        observes = "outputs"

    statistics = {"inputs": Inputs, "outputs": Outputs}

    def score(self, wrapper):
        return wrapper.weight


@pytest.mark.parametrize("layers", [1, 2])
def test_attention_projections_are_observed_through_their_parent(layers):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, layers)
    dense, inputs = copy.deepcopy(model), torch.randn(3, 5, 8)
    pruner = nc.OneshotPruner(model, default(0.5), Recording)
    padding = torch.zeros(3, 5, dtype=torch.bool)
    pruner.compress([{"src": inputs, "src_key_padding_mask": padding}])

    first = pruner.wrapper("layers.0.self_attn").statistics["inputs"]["mean"]
    torch.testing.assert_close(first, inputs.mean((0, 1)))
    for wrapper in pruner.get_modules_wrapper():
        weight = dense.get_parameter(wrapper.tensor_fqn)
        bias = dense.get_parameter(wrapper.tensor_fqn.replace("weight", "bias"))
        seen = {name: statistic["mean"] for name, statistic in wrapper.statistics.items()}
        torch.testing.assert_close(seen["outputs"], weight @ seen["inputs"] + bias)


@pytest.mark.parametrize("stream", ["hooks", "sequential", "training"])
def test_every_stream_gives_a_statistic_the_same_rows_without_padding(stream):
    seen = []

    class Rows(nc.Statistic):
        observes = "inputs"

        def update(self, rows):
            seen.append(rows)
            self.add(samples=len(rows))

    class Masker(nc.WeightMasker):
        statistics, sequential = {"rows": Rows}, stream == "sequential"

        def score(self, wrapper):
            return wrapper.weight

    class Encoder(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x = Encoder(4, 2), torch.randn(2, 3, 4)
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    pruner = nc.OneshotPruner(model, [{"op_types": ["Linear"], "sparsity": 0.5}], Masker)
    pruner.compress(None if stream == "training" else [{"x": x, "attention_mask": mask}])
    if stream == "training":
        model(x, mask).sum().backward()
        sgd(model).step()
    assert torch.cat(seen).equal(x[mask == 1])
