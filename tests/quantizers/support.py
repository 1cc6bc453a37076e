import torch

import nni_compress as nc
from tests import zoo


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def quantized(model, shape, tolerance=0.03, **options):
    """Quantise on random data, and compare on a batch of another size. Returns the result."""
    batches, others = list(torch.randn(6, 32, *shape)), torch.randn(5, *shape)
    zoo.enliven(model, batches[0])
    result = nc.quantize(model, batches[0][:2], batches, **{"activations": "static"} | options)
    assert error(zoo.run(result.model, others), zoo.run(model, others)) < tolerance
    return result


def modes(result):
    return {row.name: row.activations for row in result.report}
