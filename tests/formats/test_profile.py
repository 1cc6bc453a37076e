import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.support import default, mlp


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
