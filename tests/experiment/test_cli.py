import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nni_compress as nc
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.data.loading import load_data
from nni_compress.models import convnet
from nni_compress.training.task import accuracy
from tests.experiment.support import result_in
from tests.support import ROOT, needs_muon, run_python

QUICK = """
model: {name: lenet300}
data: {name: digits}
stages:
  - train: {epochs: 1}
  - prune:
      pruner: agp
      config_list:
        - {op_types: [default], final_sparsity: 0.8, end_epoch: 3}
      train: {epochs: 3}
"""
ENTRY = "stages.1.prune.config_list.0"


@pytest.fixture
def quick(tmp_path):
    (tmp_path / "quick.yaml").write_text(QUICK)
    return "quick.yaml"


def test_the_demo_ends_with_a_smaller_file_that_scores_what_it_says(cli, tmp_path):
    code, output, errors = cli("demo")
    assert (code, errors) == (0, "")
    assert all(word in output for word in ("test accuracy", "file size", "latency"))
    assert "\r" not in output

    folder = tmp_path / "runs/demo"
    dense, compressed = (result_in(folder)[side] for side in ("dense", "compressed"))
    assert compressed["bytes"] == (folder / "model.safetensors").stat().st_size < dense["bytes"] / 9
    assert compressed["macs"] < dense["macs"] / 3
    model = nc.load(convnet((1, 8, 8), 10), folder / "model.safetensors")
    data = load_data(load_experiment(folder / "experiment.yaml")["data"])
    assert accuracy(model.eval(), data.test) == compressed["metric"] > 0.95

    _, output, _ = cli("inspect", folder / "model.safetensors")
    assert "conv1.weight [16, 1, 3, 3] [32, 1, 3, 3] int8" in " ".join(output.split())


def test_a_run_logs_its_curves_and_its_resolved_file_runs_again(cli, quick, tmp_path):
    assert cli("run", quick, "--out", "first", "seed=3")[0] == 0
    events = EventAccumulator(str(tmp_path / "first/tensorboard")).Reload()
    assert len(events.Scalars("loss")) == len(events.Scalars("metric")) == 4
    for curve in ("target", "reached"):
        points = [event.value for event in events.Scalars(f"sparsity/fc2/{curve}")]
        assert points == pytest.approx([0, 0, 0.7, 0.8])

    assert cli("run", "first/experiment.yaml")[0] == 0
    assert result_in(tmp_path / "runs/experiment") == result_in(tmp_path / "first")
    code, _, errors = cli("run", quick, "--out", "first")
    assert (code, "results of another run" in errors) == (2, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{ENTRY}.final_sparsity=50", "config_list[0]: 'final_sparsity' is 50"),
        (f"{ENTRY}.op_names=[fc11]", "did you mean 'fc1'"),
        ("stages.1.prune.pruner=apg", "did you mean 'agp'"),
        ("stages.1.prune.pruning_algorithm=levl", "did you mean 'level'"),
        ("stages.1.prune.train=null", "add train"),
        ("stages.1.prune.penalty=0.1", "only for `pruner: slim`"),
        ("stages.1.prune.train.optimizer.name=Adamm", "did you mean 'Adam'"),
        ("stages.1.prune.train.optimizer.lr=-1", "Invalid learning rate"),
        ("stages.1.prune.train.optimizer.weight_decy=1", "did you mean 'weight_decay'"),
        ("stages.1.prune.train.scheduler=StepLR", "step_size"),
        ("stages.0.trian={epochs: 1}", "did you mean 'train'"),
        ("stages.0.train.epochs=many", "whole number"),
        ("model.name=lenet3000", "did you mean 'lenet300'"),
        ("model={factory: absent:build}", "no module 'absent'"),
        ("model.checkpoint=absent.pt", "No such file"),
        ("data.batchsize=1", "did you mean 'batch_size'"),
        ("device=tpu", "can't be used"),
        ("export=[onx]", "did you mean 'onnx'"),
        ("version=2", "upgrade"),
    ],
)
def test_bad_input_is_one_line_before_any_work(cli, quick, tmp_path, override, message):
    for command in ("check", "run"):
        code, output, errors = cli(command, quick, override)
        assert (code, output, errors.count("\n")) == (2, "", 1)
        assert message in errors
    assert not (tmp_path / "runs").exists()


def test_a_mistake_in_the_file_names_its_line(cli, quick, tmp_path):
    for right, wrong, line in [
        ("0.8", "8", 9),
        ("epochs: 1", "epoch: 1", 5),
        ("lenet300", "le", 2),
    ]:
        (tmp_path / quick).write_text(QUICK.replace(right, wrong))
        assert f"quick.yaml, line {line}: " in cli("check", quick)[2]


@pytest.mark.parametrize(
    "settings",
    [
        "precision: bf16",
        "precision: fp16, optimizer: {name: Adam, fused: true}",
        "optimizer: {name: LBFGS, max_iter: 2, line_search_fn: strong_wolfe}",
        "scheduler: ReduceLROnPlateau",
        pytest.param("optimizer: {name: Muon, lr: 0.02}", marks=needs_muon),
        "scheduler: {name: LambdaLR, lr_lambda: 'tests.experiment.support:halving'}",
        "scheduler: {name: SequentialLR, milestones: [3], schedulers: [LinearLR, ConstantLR]}",
    ],
)
@pytest.mark.filterwarnings("default:Muon trains only matrices")
def test_ways_to_train(cli, quick, tmp_path, settings):
    assert cli("run", quick, f"stages=[train: {{epochs: 3, {settings}}}]", "--out", "out")[0] == 0
    assert result_in(tmp_path / "out")["compressed"]["metric"] > 0.6


def test_distillation_follows_the_dense_model_and_not_the_labels(cli, quick, tmp_path):
    def accuracy_after(distill):
        cut = "prune: {config_list: {op_types: default, sparsity: 50%}}"
        stages = f"stages=[{cut}, train: {{epochs: 4, distill: {distill}}}]"
        assert cli("run", quick, stages, "--out", distill[:4])[0] == 0
        return result_in(tmp_path / distill[:4])["compressed"]["metric"]

    assert accuracy_after("{weight: 1}") < 0.3 < 0.8 < accuracy_after("false")  # it is untrained


def test_a_lottery_tickets_dense_model_is_the_trained_one(cli, quick, tmp_path):
    entry = "{op_types: default, sparsity: 0.9, prune_iterations: 1}"
    stages = f"stages=[prune: {{pruner: lottery, train: {{epochs: 2}}, config_list: {entry}}}]"
    assert cli("run", quick, stages, "data.validation=0", "--out", "out")[0] == 0
    result = result_in(tmp_path / "out")
    assert result["dense"]["metric"] == result["history"][2]["metric"] > 0.5
    assert result["dense"]["nonzeros"] == result["dense"]["params"]


def test_auto_and_compile_sparse_stages(cli, quick, tmp_path):
    stages = "[train: {epochs: 6}, auto: {max_drop: 0.05}, auto: {nonzeros: 0.5}, "
    stages += "train: {epochs: 1}, compile_sparse]"
    assert cli("run", quick, f"stages={stages}", "--out", "out")[0] == 0
    result = result_in(tmp_path / "out")
    assert result["stages"][1]["metric"] >= result["stages"][0]["metric"] - 0.05
    assert result["compressed"]["nonzeros"] <= result["compressed"]["params"] / 2
    assert result["compressed"]["params"] < result["dense"]["params"] / 4


def test_compile_sparse_may_follow_a_quantising_stage(cli, quick, tmp_path, sparse_wins):
    entry = "{op_types: [Linear], sparsity: 0.8, block_shape: [1, 4]}"
    stages = f"stages=[prune: {{config_list: [{entry}]}}, qat: {{train: {{epochs: 1}}}}, "
    assert cli("run", quick, stages + "compile_sparse]", "--out", "out")[0] == 0
    header = (tmp_path / "out/model.safetensors").read_bytes()[:20000].replace(b" ", b"")
    assert header.count(b'is_sparse\\":true') == 3
    code, _, errors = cli("check", quick, stages + "shrink]")
    assert (code, "follows qat" in errors) == (2, True)


def test_regression_needs_its_own_loss_and_metric(cli, tmp_path):
    (tmp_path / "line.py").write_text("""
import torch
def build(): return torch.nn.Linear(4, 1)
def data(): return [torch.utils.data.TensorDataset(x := torch.randn(640, 4), x[:, :1])] * 2
def errors(outputs, batch): return (outputs - batch[1]).square()
def loss(outputs, batch): return errors(outputs, batch).mean()
def metric(model, batches): return max(loss(model(batch[0]), batch) for batch in batches)
""")
    (tmp_path / "line.yaml").write_text("""
{model: {factory: "line:build"}, data: {factory: "line:data"}, loss: "line:loss",
 metric: "line:metric", stages: [train: {epochs: 5, optimizer: {name: SGD, lr: 0.3}}]}
""")
    assert cli("run", "line.yaml", "--out", "out")[0] == 0
    assert result_in(tmp_path / "out")["compressed"]["metric"] < 1e-6
    for override, message in {
        "loss=null": "set a `loss`",
        "metric=null": "set a `metric`",
        "loss=line:errors": "returns one number",
        "loss=torch.nn.functional:mse_loss": "function(outputs, batch)",
    }.items():
        assert message in cli("check", "line.yaml", override)[2]


def test_other_failures_exit_with_1(cli, quick):
    code, _, errors = cli("run", quick, "stages.0.train.optimizer={name: SGD, lr: 1e30}")
    assert (code, "lower the learning rate" in errors) == (1, True)


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    code, _, errors = cli("demo")
    assert (code, "nni_compress[demo]" in errors) == (2, True)


def test_init_writes_a_valid_file_and_overwrites_none(cli):
    assert [cli(*args)[0] for args in (["init"], ["check", "experiment.yaml"], ["init"])] == [
        0,
        0,
        2,
    ]
    output = " ".join(cli("inspect", "experiment.yaml")[1].split())
    assert "conv2 Conv2d 18,432" in output
    assert "10 filters fc they are the model's output" in output


def test_own_factories_and_schedule_are_found_beside_the_file(cli, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/parts.py").write_text("""
import torch
def build(width): return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))
def data():
    x = torch.randn(64, 4)
    return [torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())] * 2
def ramp(epoch): return epoch / 2
""")
    (tmp_path / "project/own.yaml").write_text("""
model: {factory: parts:build, args: {width: 8}}
data: {factory: parts:data}
export: [safetensors, onnx]
stages:
  - prune: {pruner: l1, config_list: [{op_names: [0], sparsity: 0.5}]}
  - prune: {pruner: agp, schedule: parts:ramp, config_list: [{op_names: 0}], train: {epochs: 2}}
  - prune: {pruner: level, config_list: [{op_names: 0, sparsity: 0.75}]}
  - shrink:
  - train: {epochs: 1}
""")
    assert cli("run", "project/own.yaml", "--out", "out")[::2] == (0, "")
    compressed = result_in(tmp_path / "out")["compressed"]
    assert (compressed["params"], compressed["nonzeros"]) == (30, 22)
    assert (tmp_path / "out/model.onnx").exists()
    assert (
        cli("check", "out/experiment.yaml", "model.checkpoint=model.safetensors", "stages=[]")[0]
        == 0
    )


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_each_shipped_config_is_valid(cli, config):
    spec = load_experiment(ROOT / "configs" / config)
    assert spec["stages"]
    if "name" in spec["data"]:  # the others need downloads, and `benchmarks/configs.py` runs them
        assert cli("check", ROOT / "configs" / config)[::2] == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(path.name for path in ROOT.glob("configs/*_digits.yaml")))
def test_the_configs_on_digits_run(cli, config, tmp_path):
    assert cli("run", ROOT / "configs" / config, "--out", "out")[0] == 0
    dense, compressed = (result_in(tmp_path / "out")[side] for side in ("dense", "compressed"))
    # A search ends on the knee of its front, which gives up some accuracy for far less size.
    share, least = (0.2, 0.85) if config.startswith("search") else (0.55, 0.93)
    assert compressed["nonzeros"] < share * dense["nonzeros"]
    assert min(dense["metric"], compressed["metric"]) > least


def test_importing_the_package_loads_no_extra():
    script = "import sys, nni_compress; print(*sys.modules)"
    loaded = set(run_python("-c", script).split())
    assert loaded.isdisjoint({"tensorboard", "sklearn", "transformers", "onnx", "torch._dynamo"})


LINES = """\
model: {name: lenet300}
data: {name: digits}
stages:
  - prune:
      pruner: oneshot
      round_to: 1
      config_list:
        op_names: [fc1]
        sparsity: 0.5
      train:
        epochs: 1
        optimizer:
          name: SGD
          lr: 0.1
"""


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("oneshot", "sparsity", 5),  # the message quotes a word that is also a key
        ("round_to: 1", "round_to: 0", 6),
        ("[fc1]", "[sparsity]", 8),
        ("0.5", "5", 9),
        ("        sparsity: 0.5\n", "", 7),
        ("epochs: 1", "epochs: many", 11),
        ("SGD", "lr", 13),
        ("lr: 0.1", "rate: 0.1", 14),
    ],
)
def test_an_error_names_the_line_of_its_key(cli, tmp_path, old, new, line):
    (tmp_path / "lines.yaml").write_text(LINES.replace(old, new))
    code, _, error = cli("check", "lines.yaml")
    assert (code, error.split(": ")[1]) == (2, f"lines.yaml, line {line}")
