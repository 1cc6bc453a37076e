import onnxruntime
import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.support import assert_same, cnn, default, mlp, snapshot, traces_of_pruning
from tests.surgery.support import Net, prune_and_shrink


def test_resnet50_has_its_published_macs():
    costs = nc.profile(zoo.build("resnet50"), torch.randn(1, 3, 224, 224))
    assert (round(costs.macs / 1e9, 2), costs.params) == (4.09, 25_557_032)


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (nn.Linear(8, 3), 10 * 8 * 3),
        (nn.LSTM(8, 4, batch_first=True), 10 * 4 * 4 * (8 + 4)),
        (nn.ConvTranspose1d(5, 4, 3), 2 * 8 * 5 * 4 * 3),
        (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            10 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * (2 * 5 * 5 * 8),
        ),
    ],
)
def test_macs_include_the_sequence_and_attention(layer, macs):
    assert nc.profile(layer, torch.randn(2, 5, 8)).macs == macs


def test_a_profile_counts_zeros_and_the_real_file(tmp_path):
    model = nc.LevelPruner(mlp(), default(0.75)).compress()
    costs = nc.profile(model, torch.randn(1, 8))
    nc.save(model, tmp_path / "model")
    assert (costs.params, costs.nonzeros, costs.bytes) == (
        212,
        68,
        (tmp_path / "model").stat().st_size,
    )
    assert str(costs).splitlines()[2].split() == ["fc1", "Linear", "144", "48", "128"]
    assert costs.latency_ms > 0
    assert model.training


def in_onnxruntime(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


def test_onnx_takes_any_batch_and_leaves_the_model_unchanged(tmp_path):
    model, inputs = prune_and_shrink(cnn(), (4, 5, 5)).model.train(), torch.randn(7, 4, 5, 5)
    before = snapshot(model)
    nc.export_onnx(model, inputs[:1], tmp_path / "model.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert (model.training, traces_of_pruning(model)) == (True, [])
    assert_same(snapshot(model), before)
    torch.testing.assert_close(
        in_onnxruntime(tmp_path / "model.onnx", input=inputs), model.eval()(inputs)
    )


def test_a_shrunk_language_model_exports_by_keyword(tmp_path):
    model = zoo.build("gpt2").eval()
    inputs, others = zoo.inputs_for(model), zoo.inputs_for(model, batch=5)
    small = nc.shrink(
        nc.L1FilterPruner(model, default(0.5), dummy_input=inputs).compress(), inputs
    ).model
    nc.export_onnx(small, inputs, tmp_path / "model.onnx")
    torch.testing.assert_close(
        in_onnxruntime(tmp_path / "model.onnx", **others), small(**others).logits
    )


def test_a_pruner_exports_onnx_from_a_shape(tmp_path):
    pruner, inputs = nc.LevelPruner(mlp(), default(0.5)), torch.randn(3, 8)
    model = pruner.compress()
    with pytest.raises(nc.ConfigError, match="needs an example"):
        pruner.export_model(tmp_path / "model.pt", None, tmp_path / "model.onnx")
    pruner.export_model(tmp_path / "model.pt", None, tmp_path / "model.onnx", [1, 8])
    torch.testing.assert_close(in_onnxruntime(tmp_path / "model.onnx", input=inputs), model(inputs))


def test_an_export_that_disagrees_is_not_kept(tmp_path):
    model = Net(lambda m, x: m.body(x) + torch.rand(4), body=mlp())
    with pytest.raises(RuntimeError, match="differs from torch's"):
        nc.export_onnx(model, torch.randn(2, 8), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
