import copy

import pytest
import torch

import nni_compress as nc
from nni_compress.execution.precision import without_tf32
from tests.support import CONVS, assert_same, cnn, images, run_python, snapshot


@pytest.mark.parametrize("masker", ["fpgm", "sparsegpt", "refit", "refit_filter", "auto"])
def test_the_callers_autocast_changes_no_result(masker):
    def pruned(model):
        if masker == "auto":
            return nc.auto_compress(model, batches[0][0], batches, macs=0.5).model
        config = [CONVS | {"sparsity": 0.5}]
        return nc.OneshotPruner(model, config, masker, dummy_input=batches[0][0]).compress(batches)

    dense, batches = cnn().eval(), images(30)
    expected = snapshot(pruned(copy.deepcopy(dense)))
    with torch.autocast("cpu"):
        assert_same(snapshot(pruned(dense)), expected)


@pytest.fixture
def _highest_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_highest_afterwards")
@pytest.mark.parametrize("setting", ["highest", "high", "medium"])
def test_the_users_precision_comes_back(setting):
    torch.set_float32_matmul_precision(setting)
    with without_tf32():
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == setting


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the setting is newer")
@pytest.mark.usefixtures("_highest_afterwards")
def test_so_does_that_of_one_backend():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with without_tf32():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the setting is newer")
def test_a_backend_that_followed_the_general_setting_still_does():
    program = """
import torch, nni_compress as nc
torch.backends.fp32_precision = "tf32"
nc.shrink(torch.nn.Linear(4, 4), torch.randn(2, 4))
for setting in ("tf32", "ieee", "tf32"):
    torch.backends.fp32_precision = setting
    print(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""
    assert run_python("-c", program).split() == ["tf32"] * 2 + ["ieee"] * 2 + ["tf32"] * 2
