import copy

import pytest
import torch

import nni_compress as nc
from tests.support import assert_same, cnn, default, images, sgd, snapshot, train


def filters(model, batches, masker):
    return nc.OneshotPruner(model, default(0.5), masker, dummy_input=batches[0]).compress(batches)


CALLS = {
    "auto_compress": lambda model, x: nc.auto_compress(model, x[0], x, macs=0.5).model,
    "refit": lambda model, x: nc.OneshotPruner(model, default(0.5), "refit").compress(x),
    "shrink": lambda model, x: nc.shrink(filters(model, x, "apoz"), x[0]).model,
    "recover": lambda model, x: nc.recover(model, x, teacher=copy.deepcopy(model).train(), steps=2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_caller_in_inference_mode_gets_the_same_trainable_model(call):
    model, batches = cnn().eval(), [x for x, _ in images(20)]
    expected = snapshot(call(copy.deepcopy(model), batches))
    with torch.inference_mode():
        result = call(model, [x.clone() for x in batches])
    assert_same(snapshot(result), expected)
    train(result.train(), sgd(result), images())


def test_a_model_that_was_created_in_that_mode_is_copied_or_refused():
    with torch.inference_mode():
        model, batches = cnn().eval(), [x for x, _ in images(20)]
        assert CALLS["auto_compress"](model, batches).conv2.out_channels < 16
        assert nc.profile(model, batches[0]).macs > 0
        for name in ("refit", "recover"):
            with pytest.raises(nc.ConfigError, match="inference_mode.*deepcopy"):
                CALLS[name](model, batches)
