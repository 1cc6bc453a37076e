"""Files for ExecuTorch, which the export itself runs in another process."""

import importlib
import sys

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.formats.executorch import export
from nni_compress.runtimes import RUNTIMES
from tests import zoo
from tests.quantizers import mobile
from tests.quantizers.support import error


def test_a_mobile_network_is_all_on_bytes_and_computes_what_torch_does(monkeypatch, tmp_path):
    model, batches = mobile.network(nn.SiLU, is_gated=True)
    del model[3]
    small, x = mobile.on_bytes(monkeypatch, "executorch", model, batches).model, batches[1][:1]
    report = nc.export_executorch(small, batches[0][:1], tmp_path / "model.pte")
    assert (report.delegated, report.float_weights) == (1, ())
    ((y,),), (seconds,) = export.run_programs([report.file.read_bytes()], {"x": x}, 0.01)
    assert error(y, small(x)) < 0.05
    assert 0 < seconds < 1


@pytest.mark.parametrize(("bits", "bytes_per_weight"), [(8, 1.1), (4, 0.7)])
def test_a_linear_layer_holds_its_integers(bits, bytes_per_weight, tmp_path):
    model, batches = nn.Sequential(nn.Linear(288, 512)), list(torch.randn(4, 8, 40, 288))
    result = nc.quantize(model, batches[0], batches, bits=bits, runtime="executorch")
    report = nc.export_executorch(result.model, batches[0], tmp_path / "model.pte")
    assert report.delegated == 1
    assert report.size < bytes_per_weight * 288 * 512
    assert report.size == pytest.approx(RUNTIMES["executorch"].file_size(result.model), 0.05)


def test_a_pruned_text_encoder_exports(tmp_path):
    model = zoo.from_transformers("BertModel", zoo.SMALL | {"num_hidden_layers": 1}).eval()
    x = {"input_ids": torch.randint(5, 50, (1, 9)), "attention_mask": torch.ones(1, 9).long()}
    config_list = [{"op_names": ["*.intermediate.dense"], "sparsity": 0.5}]
    nc.L1FilterPruner(model, config_list, dummy_input=x).compress()
    small = nc.quantize(nc.shrink(model, x).model, x, runtime="executorch").model
    report = nc.export_executorch(small, x, tmp_path / "model.pte")
    assert list(report.inputs) == list(x)
    assert report.delegated > 0.5


def test_an_operation_without_a_kernel_is_named_and_the_old_file_stays(tmp_path):
    class Determinant(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    (file := tmp_path / "model.pte").write_text("old")
    with pytest.raises(RuntimeError, match=r"no ExecuTorch file.*linalg_det"):
        nc.export_executorch(Determinant(), torch.randn(3, 3), file)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_file_that_differs_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "lower", lambda _: (b"", []))
    monkeypatch.setattr(export, "run_programs", lambda *_: ([[torch.zeros(2, 4)]], []))
    with pytest.raises(RuntimeError, match="differs from torch's"):
        nc.export_executorch(nn.Linear(8, 4), torch.randn(2, 8), tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())


def test_groups_for_another_runtime_are_refused(tmp_path):
    small = nc.quantize(nn.Linear(48, 8), x := torch.randn(2, 48), bits=4, group_size=16).model
    with pytest.raises(nc.ConfigError, match='runtime="executorch"'):
        nc.export_executorch(small, x, tmp_path / "model.pte")


def test_a_missing_or_mismatched_package_is_named(monkeypatch, tmp_path):
    arguments = nn.Linear(8, 4), torch.randn(2, 8), tmp_path / "model.pte"
    monkeypatch.setitem(sys.modules, "executorch.runtime", None)
    with pytest.raises(nc.ConfigError, match=r"nni_compress\[executorch\]"):
        nc.export_executorch(*arguments)

    def fail(name):
        raise ImportError("undefined symbol")

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(nc.ConfigError, match=r"beside torch .*undefined symbol"):
        nc.export_executorch(*arguments)
