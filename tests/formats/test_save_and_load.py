import copy
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nni_compress as nc
from nni_compress.formats import coding
from nni_compress.formats.model_file import read_model_file
from tests import zoo
from tests.forking import run_forked
from tests.support import assert_same, cnn, default, mlp, named, sgd, snapshot
from tests.surgery.support import assert_computes_the_same, prune_and_shrink


@given(
    size=st.sampled_from([0, 1, 255, 256, 3001]),
    density=st.sampled_from([0, 0.002, 0.05, 0.3, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.bool]),
)
def test_coding_keeps_every_bit(size, density, dtype):
    values = torch.tensor([1.5, -0.0, float("nan"), float("inf"), -3])[torch.randint(5, (size, 2))]
    tensor = torch.where(torch.rand(size, 2) < density, values, 0).to(dtype).T
    name, parts = coding.encode(tensor)
    decoded = coding.decode(name, parts, tensor.shape)
    assert (decoded.dtype, decoded.shape) == (dtype, tensor.shape)
    assert not size or torch.equal(*(t.flatten().view(torch.uint8) for t in (decoded, tensor)))
    assert sum(part.nbytes for part in parts.values()) <= tensor.nbytes


@pytest.mark.parametrize(
    ("sparsity", "expected", "gain"),
    [(0, "dense", 0.99), (0.5, "bitmask", 1.85), (0.9, "gaps", 7.5), (0.99, "gaps", 60)],
)
def test_each_tensor_takes_its_smallest_coding(sparsity, expected, gain, tmp_path):
    model = nc.LevelPruner(nn.Linear(1000, 1000), default(sparsity)).compress()
    nc.save(model, path := tmp_path / "model.safetensors")
    assert read_model_file(path).manifest["tensors"]["weight"]["coding"] == expected
    assert path.stat().st_size * gain <= 4 * zoo.parameters(model)
    assert_same(snapshot(nc.load(nn.Linear(1000, 1000), path)), snapshot(model))


def test_shrunk_twice_and_loaded_in_a_new_process(tmp_path):
    small = prune_and_shrink(prune_and_shrink(cnn(), (4, 5, 5)).model, (4, 5, 5)).model
    assert small.conv1.out_channels == 2
    nc.save(small, tmp_path / "model.safetensors")
    script = f"""
import pickle, torch, nni_compress
from tests.support import cnn
pickle.load = pickle.loads = torch.load = None
model = nni_compress.load(cnn(), {str(tmp_path / "model.safetensors")!r})
print(model.eval()(torch.ones(1, 4, 5, 5)).tolist())
"""
    assert json.loads(run_forked("-c", script)) == small(torch.ones(1, 4, 5, 5)).tolist()


@pytest.mark.parametrize("name", ["gpt2", "llama", "lstm"])
def test_a_model_on_the_meta_device_gets_its_values_buffers_and_ties(name, tmp_path):
    model = zoo.build(name).eval()
    inputs = zoo.inputs_for(model)
    config = [{"op_types": ["default", "LSTM"], "sparsity": 0.5}]
    small = nc.shrink(nc.L1FilterPruner(model, config, dummy_input=inputs).compress(), inputs).model
    nc.save(small, tmp_path / "model.safetensors")
    with torch.device("meta"):
        fresh = zoo.build(name)
    if name == "gpt2":
        fresh.lm_head.weight = nn.Parameter(fresh.lm_head.weight.clone())
    loaded = nc.load(fresh, tmp_path / "model.safetensors")
    assert_computes_the_same(loaded, small, inputs, tolerance=0)
    assert zoo.parameters(loaded) == zoo.parameters(small)


def test_the_files_dtype_wins(tmp_path):
    nc.save(model := mlp().bfloat16(), tmp_path / "model.safetensors")
    assert_same(snapshot(nc.load(mlp(), tmp_path / "model.safetensors")), snapshot(model))


def test_an_earlier_optimizer_works_unless_shapes_changed(tmp_path):
    nc.save(mlp(), tmp_path / "dense")
    nc.save(prune_and_shrink(mlp(), (8,)).model, tmp_path / "small")
    model = mlp()
    optimizer = sgd(model)
    nc.load(model, tmp_path / "dense")
    optimizer.step()
    nc.load(model, tmp_path / "small")
    with pytest.raises(RuntimeError, match="make a new one"):
        optimizer.step()


def with_edit(kind, name, **details):
    return lambda file: file.manifest["edits"].append({"edit": kind, "name": name, **details})


class TestBadFiles:
    @pytest.fixture
    def path(self, tmp_path):
        model = prune_and_shrink(mlp(), (8,)).model
        nc.save(nc.LevelPruner(model, default(0.9)).compress(), tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    def refuses(self, path, message, model=None):
        model = model or mlp()
        before = copy.deepcopy(model)
        with pytest.raises(nc.ConfigError, match=message):
            nc.load(model, path)
        assert_same(snapshot(model), snapshot(before))
        assert str(model) == str(before)

    def test_any_truncation(self, path):
        content = path.read_bytes()
        for length in range(0, len(content), 37):
            path.write_bytes(content[:length])
            self.refuses(path, "truncated")

    def test_any_altered_byte(self, path):
        content = path.read_bytes()
        for position in range(0, len(content), 3):
            path.write_bytes(
                content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
            )
            self.refuses(path, "damaged|wasn't written by|format version")

    def test_a_newer_format(self, path):
        path.write_bytes(path.read_bytes().replace(b'"version":"3"', b'"version":"4"'))
        self.refuses(path, "version 4.*upgrade")

    def test_other_files(self, path):
        self.refuses(path.with_name("absent"), "can't read")
        self.refuses(path.parent, "can't read")
        safetensors.torch.save_model(mlp(), path)
        self.refuses(path, "wasn't written by")
        torch.save(mlp().state_dict(), path)
        self.refuses(path, "no safetensors file")

    @pytest.mark.parametrize(
        ("layers", "message"),
        [
            ({"fc1": nn.Linear(8, 32), "fc2": nn.Linear(32, 4)}, r"shape \[16, 8\].*\[32, 8\]"),
            ({"fc1": nn.Linear(8, 16)}, "layer 'fc2', which the model lacks"),
            ({"fc1": nn.Linear(8, 16), "fc2": nn.Embedding(4, 16)}, "is a Linear"),
            (
                {"fc1": nn.Linear(8, 16), "fc2": nn.Linear(16, 4), "x": nn.PReLU()},
                "lacks 'x.weight'",
            ),
        ],
    )
    def test_another_architecture(self, path, layers, message):
        self.refuses(path, f"another architecture.*{message}", named(**layers))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda f: f.manifest["tensors"]["fc1.weight"].update(shape=[2**40, 8]), "another"),
            (lambda f: f.manifest["tensors"]["fc1.weight"].update(shape=[-1, 8]), "invalid"),
            (lambda f: f.manifest["tensors"]["fc1.weight"].update(shape=[1, 8]), "damaged"),
            (lambda f: f.manifest["tensors"]["fc1.bias"].update(tied=["fc2.bias"]), "another"),
            (with_edit("set_attribute", "forward", dense=2, value=1), "another"),
            (with_edit("set_attribute", "fc1.out_features", dense=16, value=99), "another"),
            (with_edit("set_config", "", key="auto_map", value=1), "another"),
            (with_edit("drop_module", "fc1", children=3), "another"),
            (with_edit("drop_module", "absent.0", children=3), "another"),
            (with_edit("replace_module", "fc1", **{"with": "os.system"}), "invalid"),
            (lambda f: f.manifest.update(classes={"fc1": "os.system"}), "invalid"),
            (lambda f: f.parts.update({"fc2.bias": torch.ones(4, dtype=torch.int8)}), "int8"),
        ],
    )
    def test_a_crafted_file_with_a_valid_checksum(self, path, change, message):
        file = read_model_file(path)
        change(file)
        file.write(path)
        self.refuses(path, message)


@pytest.mark.parametrize(
    "dtype", [torch.complex64, torch.complex128, torch.float8_e4m3fnuz], ids=str
)
@pytest.mark.parametrize("shape", [(), (3, 5), (900,)])
def test_unusual_dtypes_come_back_bit_for_bit(tmp_path, dtype, shape):
    model, fresh = mlp(), mlp()
    values = torch.randn(shape, dtype=dtype if dtype.is_complex else None) * (
        torch.rand(shape) < 0.3
    )
    model.register_buffer("table", values.to(dtype).conj())
    fresh.register_buffer("table", torch.ones(shape).to(dtype))
    nc.save(model, tmp_path / "model")
    assert nc.load(fresh, tmp_path / "model").table.tolist() == model.table.resolve_conj().tolist()
    assert fresh.table.dtype == dtype


def test_the_same_model_gives_the_same_bytes(tmp_path):
    model, contents = named(**{"größe\t": nn.Linear(2, 2)}), set()
    for _ in range(8):
        nc.save(model, tmp_path / "model")
        contents.add((tmp_path / "model").read_bytes())
    assert len(contents) == 1
    nc.load(model, tmp_path / "model")
