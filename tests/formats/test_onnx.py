import re
import runpy

import onnxruntime
import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.support import ROOT, assert_same, cnn, default, mlp, snapshot, traces_of_pruning
from tests.surgery.support import Net, prune_and_shrink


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
    inputs, others = zoo.inputs_for(model), zoo.inputs_for(model, batch=5, length=12)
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


def exported(model, example, tmp_path, **options):
    """The report, and a function from inputs to the file's outputs."""
    report = nc.export_onnx(model, example, tmp_path / "model.onnx", **options)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def run(*inputs):
        feed = {name: x.numpy() for name, x in zip(report.inputs, inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return report, run


def test_the_size_of_images_is_free_where_the_model_allows(tmp_path):
    model, images = zoo.UNet((4, 8)).eval(), torch.randn(3, 3, 10, 22)
    report, run = exported(model, torch.randn(1, 3, 8, 8), tmp_path)
    assert report.inputs == {"input": ("batch", 3, "height", "width")}
    torch.testing.assert_close(run(images)[0], model(images))
    flat = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2), nn.Flatten(), nn.Linear(32, 2))
    report, _ = exported(flat, torch.randn(9, 1, 9, 9), tmp_path)
    assert report.inputs == {"input": ("batch", 1, 9, 9)}


def test_axes_can_be_named_or_all_fixed(tmp_path):
    model, x = nn.Linear(8, 4), torch.randn(2, 5, 8)
    report, _ = exported(model, x, tmp_path, dynamic_axes={"input": {1: "frames"}})
    assert report.inputs == {"input": (2, "frames", 8)}
    assert exported(model, x, tmp_path, dynamic_axes=None)[0].inputs == {"input": (2, 5, 8)}
    with pytest.raises(nc.ConfigError, match="did you mean 'input'"):
        exported(model, x, tmp_path, dynamic_axes={"inputs": [0]})
    with pytest.raises(nc.ConfigError, match="no dimension 3"):
        exported(model, x, tmp_path, dynamic_axes={"input": [3]})


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.cat([m.fc(chunk) for chunk in x.split(16)]),
        lambda m, x: m.fc(x if len(x) == 1 else x - x.mean(0)),
        lambda m, x: m.fc(x if x.shape[0] <= 1000 else -x),
    ],
)
def test_an_axis_that_is_wrong_at_some_size_is_fixed(forward, tmp_path):
    model, x = Net(forward, fc=nn.Linear(8, 4)), torch.randn(2, 9, 8)
    with pytest.warns(UserWarning, match="'batch' is fixed in the file: at size"):
        report, run = exported(model, x[:, :5], tmp_path)
    assert (report.inputs, list(report.fixed)) == ({"input": (2, "sequence", 8)}, ["batch"])
    torch.testing.assert_close(run(x)[0], model(x))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recurrent_layer_exports_with_its_state(batch, tmp_path):
    def inputs(batch, length):
        return torch.randn(batch, length, 4), (torch.randn(1, batch, 3), torch.randn(1, batch, 3))

    model, (x, state) = nn.LSTM(4, 3, batch_first=True), inputs(6, 11)
    report, run = exported(model, inputs(batch, 5), tmp_path)
    assert list(report.inputs.values()) == [("batch", "sequence", 4), *[(1, "batch", 3)] * 2]
    y, state_after = model(x, state)
    torch.testing.assert_close(run(x, *state), [y, *state_after])


def test_the_sequence_may_come_first(tmp_path):
    model, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.randn(7, 3, 8)
    report, run = exported(model, torch.randn(5, 2, 8), tmp_path)
    assert report.inputs == {"input": ("sequence", "batch", 8)}
    torch.testing.assert_close(run(x)[0], model(x))


def test_outputs_may_share_a_name_or_a_tensor(tmp_path):
    def forward(model, batch):
        return {"x": (y := model(batch["x"])), "again": y, "mask": batch["mask"]}

    model, x, mask = nn.Linear(4, 4), torch.randn(3, 4), torch.ones(3, 4)
    report, run = exported(model, {"x": x, "mask": mask}, tmp_path, forward=forward)
    assert report.outputs == ("output_x", "again", "output_mask")
    torch.testing.assert_close(run(x, mask), [model(x), model(x), mask])


@pytest.mark.parametrize(
    ("dtype", "in_file"),
    [(torch.float16,) * 2, (torch.bfloat16, torch.float32), (torch.float64, torch.float32)],
)
def test_the_dtype_is_kept_where_onnxruntime_can_run_it(dtype, in_file, tmp_path):
    model, x = nn.Conv1d(2, 2, 1).to(dtype), torch.randn(2, 2, 3).to(dtype)
    report, run = exported(model, x, tmp_path)
    assert ("float32" in str(report)) == (dtype != in_file)
    torch.testing.assert_close(run(x.to(in_file))[0], model(x).to(in_file), atol=0.02, rtol=0)


def test_external_weights_are_listed_and_go_only_with_their_file(tmp_path, monkeypatch):
    model, x, save = nn.Linear(256, 256), torch.randn(2, 256), torch.onnx.ONNXProgram.save
    with monkeypatch.context() as patch:  # as torch does by itself from 1.5 GiB
        patch.setattr(torch.onnx.ONNXProgram, "save", lambda *a, **_: save(*a, external_data=True))
        report, run = exported(model, x, tmp_path)
    data = tmp_path / "model.onnx.data"
    assert report.files == (tmp_path / "model.onnx", data)
    torch.testing.assert_close(run(x)[0], model(x))
    assert list(exported(model, x, tmp_path)[0].files) == list(tmp_path.iterdir())
    data.write_text("mine")
    exported(model, x, tmp_path)
    assert data.read_text() == "mine"


def through_a_buffer(m, x):
    (peak := torch.zeros(1))[0] = x.abs().max()
    return m.fc(x) if peak < 1e3 else x


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x) if x.abs().max() < 1e3 else x,
        lambda m, x: m.fc(x) if max(x.flatten().tolist()) < 1e3 else x,
        through_a_buffer,
    ],
)
def test_a_branch_on_values_is_refused_unless_its_line_is_accepted(forward, tmp_path):
    model, x = Net(forward, fc=nn.Linear(4, 4)), torch.randn(2, 4)
    for accepted in ([], ["test_onnx.py:1"]):
        with pytest.raises(nc.ConfigError, match="branches on the values") as caught:
            exported(model, x, tmp_path, accept_branches=accepted)
    assert list(tmp_path.iterdir()) == []
    lines = re.findall(r"test_onnx.py:\d+", str(caught.value))
    _, run = exported(model, x, tmp_path, accept_branches=lines)
    torch.testing.assert_close(run(2 * x)[0], model(2 * x))


def with_a_check(m, x):
    if not x.isfinite().all():
        raise ValueError("broken input")
    return m.fc(x)


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: torch.cond(x.abs().max() < 10, m.fc, torch.neg, (x,)), with_a_check],
)
def test_a_graphs_own_branch_and_a_mere_check_are_exported(forward, tmp_path):
    model, x = Net(forward, fc=nn.Linear(4, 4)), torch.randn(2, 4)
    _, run = exported(model, x, tmp_path, dynamic_axes=None)
    for each in (x, 100 * x):
        torch.testing.assert_close(run(each)[0], model(each))


def test_an_output_that_is_empty_for_the_example_is_refused(tmp_path):
    model = Net(lambda m, x: (y := m.fc(x))[y > 1e3], fc=nn.Linear(4, 4))
    with pytest.raises(nc.ConfigError, match="can't be checked, being empty"):
        exported(model, torch.randn(2, 4), tmp_path)


def test_a_list_that_is_one_argument_is_explained(tmp_path):
    model = Net(lambda m, images: m.fc(torch.stack(images)), fc=nn.Linear(4, 4))
    with pytest.raises(nc.ConfigError, match=r"write \(\[...\],\)"):
        exported(model, [torch.randn(4)], tmp_path)


def test_a_failure_names_the_operation_and_nothing_more(tmp_path, capfd):
    model = Net(lambda m, x: torch.special.bessel_j0(m.fc(x)), fc=nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="no form for the operation .*bessel_j0") as caught:
        exported(model, torch.randn(2, 4), tmp_path)
    assert len(str(caught.value)) < 200
    assert "graph" not in "".join(capfd.readouterr())


def test_a_detector_gives_torchs_boxes(tmp_path):
    from torchvision.models import detection

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    model = detection.FasterRCNN(backbone, 3, 64, 64, rpn_anchor_generator=anchors).eval()
    model.roi_heads.box_predictor.cls_score.weight.data *= 100  # so that no scores are tied
    model(example := [torch.rand(3, 64, 64)])  # its pooling takes its scale from the first image
    report, run = exported(model, (example,), tmp_path)
    assert report.inputs["input"][1:] == ("height", "width")
    (expected,) = model([image := torch.rand(3, 48, 80)])
    assert len(expected["boxes"]) > 3
    torch.testing.assert_close(run(image), list(expected.values()), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["llama", "whisper"])
def test_the_manuals_loop_generates_torchs_tokens_with_the_cache(name, tmp_path):
    dense = zoo.build(name).eval()
    for parameter in dense.parameters():
        parameter.data *= 8 if parameter.ndim > 1 else 1  # or else it repeats one token
    example, others = zoo.inputs_for(dense), zoo.inputs_for(dense, batch=3, length=4)
    nc.L1FilterPruner(dense, default(0.5), dummy_input=example).compress()
    small = nc.shrink(dense, example).model
    report = nc.export_onnx(small, example, tmp_path / "model.onnx", cache=True)
    assert (report.fixed, len(report.files)) == ({}, 1 + (name == "whisper"))

    key = "input_ids" if name == "llama" else "decoder_input_ids"
    others.pop("attention_mask", None)
    source = {k: v.numpy() for k, v in others.items() if k != key}
    generate = runpy.run_path(ROOT / "examples/onnx_generate.py")["generate"]
    tokens = generate(tmp_path / "model.onnx", others[key].numpy(), 8, **source)
    for _ in range(8):
        others[key] = torch.cat([others[key], small(**others).logits[:, -1:].argmax(-1)], 1)
    assert tokens.tolist() == others[key].tolist()
    assert len(set(tokens[:, -8:].flat)) > 2


def test_a_state_that_is_no_key_value_cache_is_refused(tmp_path):
    with pytest.raises(nc.ConfigError, match="needs a model of transformers that generates"):
        exported(mlp(), torch.randn(2, 8), tmp_path, cache=True)
    mamba = zoo.from_transformers("MambaForCausalLM", zoo.SMALL)
    with pytest.raises(nc.ConfigError, match="isn't a plain key-value cache"):
        exported(mamba, torch.randint(9, (2, 5)), tmp_path, cache=True)


def test_what_a_model_keeps_for_its_last_size_does_not_fix_that_size(tmp_path):
    def forward(model, x):
        if getattr(model, "seen", None) != x.shape:
            model.seen, model.grid = x.shape, torch.arange(x.shape[1])[:, None]
        return model.fc(x) + model.grid

    model, x = Net(forward, fc=nn.Linear(4, 4)), torch.randn(3, 9, 4)
    _, run = exported(model, torch.randn(2, 5, 4), tmp_path)
    torch.testing.assert_close(run(x)[0], model(x))
