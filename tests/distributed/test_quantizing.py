import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.calibration.regression import Regression
from nni_compress.quantized.swapping import places_of_weights
from tests.gguf_files.support import token_batches
from tests.served.support import error, with_outliers
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")
X = torch.arange(256.0).sin().view(8, 4, 8)


def quantized(rank, name, options, count=9, is_sampled=False):
    """Return the weights, and how often this process ran the last layer that is solved."""
    model, batches, calls = with_outliers(name), token_batches(count), []
    if is_sampled and rank is not None:
        batches = batches[5:] if rank else batches[:5]
    model.model.layers[1].mlp.register_forward_pre_hook(Counter(calls))
    group = False if rank is None else None
    ids = token_batches()[0]
    result = nc.quantize(model, ids, batches, runtime="vllm", process_group=group, **options)
    weights = {
        places[0].name: w.dequantized() for w, places in places_of_weights(result.model).items()
    }
    return weights | {"norm": result.model.model.layers[1].input_layernorm.weight.data}, len(calls)


class Counter:
    def __init__(self, calls):
        self.calls = calls

    def __call__(self, *_):
        self.calls.append(None)

    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize(
    ("name", "options", "count", "is_sampled"),
    [
        ("qwen2", {"bits": 4}, 9, False),
        ("qwen2", {"bits": 4, "algorithm": "gptq"}, 9, True),
        ("llama", {"activations": "dynamic"}, 9, False),
        ("mixtral", {"bits": 4, "algorithm": "refit"}, 9, False),
        ("llama", {"bits": 4, "algorithm": "refit"}, 1, False),  # so rank 1 gets no batch
    ],
)
def test_two_ranks_give_one_processs_weights(two_ranks, name, options, count, is_sampled):
    arguments = name, options, count, is_sampled
    (alone, calls), (first, second) = quantized(None, *arguments), two_ranks(quantized, *arguments)
    assert_same(first[0], second[0])
    assert second[1] < calls
    nearest, _ = quantized(None, name, options | {"algorithm": "nearest"}, count)
    # One code that rounds the other way moves all that follow it, so later layers differ more.
    early = "model.layers.0.self_attn.q_proj.weight"
    assert error(first[0][early], alone[early]) < 0.1 * error(nearest[early], alone[early])
    dense = with_outliers(name).state_dict()
    losses = [
        sum(error(each[k], dense[k]) for k in each if k in dense) for each in (first[0], alone)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def failing(rank):
    def forward(model, batch):
        if rank and batch.shape[0] == 3:
            raise ValueError("a bad batch")
        return model(batch)

    model, batches = nn.Linear(8, 8), [torch.ones(size, 8) for size in (4, 4, 4, 4, 3)]
    try:
        nc.quantize(model, batches[0], batches, forward=forward, process_group=None)
    except Exception as error:
        return str(error)


def test_a_rank_that_fails_stops_the_other(two_ranks):
    first, second = two_ranks(failing)
    assert "rank 1 failed" in first
    assert "a bad batch" in second


def out_of_memory(rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(Regression, "load_state_dict", lambda *_: 1 / 0)
        try:
            nc.quantize(nn.Linear(8, 8), X[0], list(X), process_group=None)
        except Exception as error:
            return str(error)


def test_a_rank_that_fails_between_broadcasts_stops_the_other(two_ranks):
    assert "rank 1 failed with ZeroDivisionError" in two_ranks(out_of_memory)[0]


def alone_among_ranks(rank):
    return rank or nc.quantize(nn.Linear(8, 8), torch.ones(4, 8), [torch.ones(4, 8)]).report.layers


def test_by_default_one_rank_may_call_alone(two_ranks):
    assert len(two_ranks(alone_among_ranks)[0]) == 1
