"""Padding is left out, even where the batch is as large as the sequence is long."""

import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.support import default


class Sums(nc.Statistic):
    observes = "inputs"

    def update(self, inputs):
        self.add(total=inputs.sum(0), samples=len(inputs))


class Transposing(nn.Module):
    """It takes the batch first, and gives its encoder the sequence first."""

    def __init__(self):
        super().__init__()
        self.first, self.encoder = nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0)
        self.last = nn.Linear(8, 8)

    def forward(self, src, src_key_padding_mask):
        return self.last(self.encoder(self.first(src).transpose(0, 1), None, src_key_padding_mask))


def sums(model, batch, is_sequential, kind="default"):
    seen = {}

    class Recorder(nc.WeightMasker):
        statistics, sequential = {"sums": Sums}, is_sequential

        def score(self, wrapper):
            seen[wrapper.label] = wrapper.statistics["sums"].state_dict()
            return wrapper.weight.abs()

    pruner = nc.OneshotPruner(model, [{"op_types": [kind], "sparsity": 1e-6}], Recorder)
    pruner.compress([batch])
    pruner.finalize()
    return seen


def padded(filler, *, batch_first):
    mask = torch.arange(6) < torch.tensor([0, 4, 3, 4, 2, 4])[:, None]
    tokens = torch.randn(6, 6, 8, generator=torch.Generator().manual_seed(0))
    tokens = torch.where(mask[..., None], filler, tokens)
    return {"src": tokens if batch_first else tokens.transpose(0, 1), "src_key_padding_mask": mask}


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_shrunk", [False, True])
def test_torchs_layers_see_exactly_the_real_tokens(batch_first, is_sequential, is_shrunk):
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first).eval()
    one, other = (padded(filler, batch_first=batch_first) for filler in (0, torch.arange(8.0)))
    if is_shrunk:
        nc.L1FilterPruner(model, default(0.5), dummy_input=one).compress()
        model = nc.shrink(model, one).model
    seen = sums(model, one, is_sequential)
    assert [int(each["samples"]) for each in seen.values()] == [19] * 4
    torch.testing.assert_close(sums(model, other, is_sequential), seen)


@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_layer_of_unknown_order_sees_no_padding(is_sequential):
    model = Transposing().eval()
    one, other = (padded(filler, batch_first=True) for filler in (0, torch.arange(8.0)))
    torch.testing.assert_close(sums(model, other, is_sequential), sums(model, one, is_sequential))


@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_decoders_padding_is_known_from_its_labels(is_sequential):
    model = zoo.build("t5").eval()
    batch = zoo.inputs_for(model, batch=2, length=6)
    labels = torch.tensor([[-100, 4, -100, 6, 7], [4, 5, -100, -100, -100]])  # a prompt is real
    masked = batch | {"decoder_attention_mask": torch.arange(5) < torch.tensor([[5], [2]])}
    labelled = batch | {"labels": labels}
    seen, expected = (sums(model, each, is_sequential, "Linear") for each in (labelled, masked))
    torch.testing.assert_close(seen, expected)
    assert nc.quantize(model, batch, validation=[labelled]).report.fidelity.samples == 4 + 1
