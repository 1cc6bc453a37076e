import pytest
import torch

import nni_compress as nc
from tests.forking import run_forked
from tests.support import (
    CONVS,
    assert_same,
    cnn,
    default,
    fc,
    images,
    linear,
    mlp,
    snapshot,
    traces_of_pruning,
    train,
    zeros,
)


def train_epochs(first, last, load=None, save=None):
    torch.manual_seed(first)
    model = cnn()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    config = [CONVS | {"final_sparsity": 0.5, "end_epoch": 5}]
    pruner = nc.AGPPruner(model, config, optimizer, "taylorfo", statistics_batch_num=2)
    parts = pruner, model, optimizer
    if load:
        for part, state in zip(parts, torch.load(load, weights_only=True), strict=True):
            part.load_state_dict(state)
    pruner.compress()
    for epoch in range(first, last):
        pruner.update_epoch(epoch)
        train(model, optimizer, images(seed=epoch))
    if save:
        torch.save([part.state_dict() for part in parts], save)
    return model


def test_three_epochs_and_three_in_a_new_process_equal_six(tmp_path):
    file = tmp_path / "checkpoint.pt"
    train_epochs(0, 3, save=file)
    script = f"""
import torch; torch.set_num_threads({torch.get_num_threads()})
from tests.pruners.test_state_and_export import train_epochs
train_epochs(3, 6, load={str(file)!r}, save={str(file)!r})
"""
    run_forked("-c", script)
    assert_same(dict(torch.load(file)[1]), snapshot(train_epochs(0, 6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "no pruner's state"),
        ({"version": 2}, "version 2.*upgrade"),
        ({"masker": "L1Masker"}, "saved with L1Masker"),
        ({"round": 1}, "another kind of pruner"),
        ({"layers": {}}, "selects 'fc1.weight'"),
        ({"masks": {"fc1.weight": torch.ones(2, 2).bool()}}, r"'fc1.weight' is \[2, 2\]"),
    ],
)
def test_a_wrong_state_changes_nothing(change, message):
    source, model = nc.LevelPruner(mlp(), default(0.5)), mlp()
    source.compress()
    with pytest.raises(nc.ConfigError, match=message):
        nc.LevelPruner(model, default(0.5)).load_state_dict(source.state_dict() | change)
    assert (zeros(model.fc1.weight), traces_of_pruning(model)) == (0, [])


class TestExport:
    @pytest.fixture
    def pruner(self):
        pruner = nc.L1FilterPruner(cnn(), [CONVS | {"sparsity": 0.5}])
        pruner.compress()
        return pruner

    def test_writes_a_plain_state_dict_and_nnis_masks(self, pruner, tmp_path):
        pruner.export_model(tmp_path / "new/model.pt", str(tmp_path / "masks.pt"))
        cnn().load_state_dict(state := torch.load(tmp_path / "new/model.pt", weights_only=True))
        assert_same(dict(state), snapshot(pruner.model))
        masks = torch.load(tmp_path / "masks.pt", weights_only=True)
        assert set(masks) == {"conv1", "conv2"}
        assert_same(
            masks["conv1"], {k: (state[f"conv1.{k}"] != 0).float() for k in ("weight", "bias")}
        )

        fresh = nc.apply_compression_results(cnn(), tmp_path / "masks.pt")
        assert torch.equal(fresh.conv2.weight == 0, state["conv2.weight"] == 0)

    def test_a_failure_leaves_the_files_as_they_were(self, pruner, tmp_path):
        (tmp_path / "model.pt").write_text("old")
        with pytest.raises(nc.ConfigError, match="is a folder"):
            pruner.export_model(tmp_path / "model.pt", tmp_path)
        assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("model.pt", "old")]

    def test_wrong_mask_files_change_nothing(self, pruner, tmp_path):
        pruner.export_model(tmp_path / "model.pt", tmp_path / "masks.pt")
        torch.save(cnn(), tmp_path / "pickle.pt")
        (tmp_path / "short.pt").write_bytes((tmp_path / "masks.pt").read_bytes()[:300])
        model = cnn()
        del model.conv2
        for file, message in [
            ("model.pt", "not its model_path"),
            ("masks.pt", "'conv2.weight', which this model doesn't have"),
            ("pickle.pt", "more than tensors"),
            ("short.pt", "damaged"),
            ("absent.pt", "No such file"),
        ]:
            with pytest.raises(nc.ConfigError, match=message):
                nc.apply_compression_results(model, tmp_path / file)
        assert zeros(model.conv1.weight) == 0


def test_the_report_counts_zeros_in_the_tensor_itself():
    model = linear(torch.randn(2, 32), [1, 1])
    pruner = nc.LevelPruner(model, fc(0.3))
    pruner.compress()
    (row,) = pruner.report()
    assert (row.asked, row.reached, row.zeros) == (0.3, 19 / 64, zeros(model.fc.weight))
    assert str(pruner.report()).splitlines()[2].split()[:4] == ["fc", "Linear", "30.0%", "29.7%"]


def test_calc_mask_answers_before_compress_and_changes_nothing():
    model = linear([[1], [3], [2], [4]], [1, 1, 1, 1])
    pruner = nc.L1FilterPruner(model, fc(0.5))
    for layer in (model.fc, pruner.wrapper("fc")):
        answer = pruner.calc_mask(layer)
        assert answer["weight_mask"].flatten().tolist() == [False, True, False, True]
        assert answer["bias_mask"].tolist() == [False, True, False, True]
    assert zeros(model.fc.weight) == 0


def test_finalize_leaves_the_named_config_values():
    model = mlp()
    pruner = nc.LevelPruner(model, [default(0.5)[0] | {"block_shape": [1, 4]}])
    pruner.compress()
    with pytest.raises(nc.ConfigError, match="did you mean 'block_shape'"):
        pruner.finalize(["blockshape"])
    pruner.finalize(["sparsity"], {"fc2": ["block_shape"]})
    assert model.fc1.sparse_params == {"sparsity": 0.5}
    assert model.fc2.sparse_params == {"sparsity": 0.5, "block_shape": [1, 4]}


def test_the_report_explains_what_a_user_would_not_expect():
    model = mlp().append(torch.nn.GRU(4, 4))
    pruner = nc.LevelPruner(model, [default(0.5)[0] | {"block_shape": [64, 64]}])
    pruner.compress()
    model.fc2 = torch.nn.Linear(16, 4)
    for note in ("less than one", "no longer in the model", "leaves recurrent layers out"):
        assert note in str(pruner.report())
