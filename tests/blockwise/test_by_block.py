import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn

import nni_compress as nc
from nni_compress.blockwise.folder import BlockFolder
from nni_compress.blockwise.shell import Shell
from nni_compress.rounders import RefitRounder
from tests import zoo
from tests.support import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")
LLAMA = zoo.SMALL | {"num_hidden_layers": 3, "tie_word_embeddings": True, "initializer_range": 0.05}


def llama(**changes):
    torch.manual_seed(0)
    model = zoo.from_transformers("LlamaForCausalLM", LLAMA | changes).eval()
    return model, [zoo.inputs_for(model, 8, 24) for _ in range(4)]


def on_disk(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, device_map={"": "disk"}, offload_folder=folder)


@torch.no_grad()
def error(model, dense, batch):
    return float((zoo.run(model, batch) - zoo.run(dense, batch)).norm())


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "whisper", "vit", "resnet18"])
def test_a_model_on_disk_is_quantised_as_well_as_one_in_memory(tmp_path, name):
    model = zoo.build(name).eval()
    *batches, unseen = (zoo.inputs_for(model, 8, 12, 32) for _ in range(5))
    source = model if name == "resnet18" else on_disk(model, tmp_path / "dense")
    options = {"bits": 4, "activations": None, "validation": [unseen]}
    options |= {"algorithm": "nearest"} if name == "resnet18" else {}
    whole = nc.quantize(model, batches[0], batches, **options)
    result = nc.quantize(source, batches[0], batches, folder=tmp_path / "blocks", **options)
    assert {(r.name, r.bits) for r in result.report} == {(r.name, r.bits) for r in whole.report}
    ours, theirs = (error(each.model, model, unseen) for each in (result, whole))
    assert ours < (2 if name == "bert" else 1.2) * theirs  # BERT's error is of only 16 logits
    nc.save(result.model, tmp_path / "file")
    assert error(nc.load(zoo.build(name), tmp_path / "file"), result.model, unseen) == 0


def test_the_report_is_that_of_the_finished_model_and_the_table_stays_tied(tmp_path):
    model, batches = llama()
    before, source = snapshot(model), on_disk(model, tmp_path)
    for each in (model, source):
        result = nc.quantize(each, batches[0], batches, bits=4, folder=tmp_path / str(id(each)))
        assert result.model.lm_head.weight is result.model.model.embed_tokens.weight
        with torch.no_grad():
            real = batches[2]["attention_mask"][:, 1:].bool()
            ours, theirs = (zoo.run(m, batches[2])[:, :-1][real] for m in (result.model, model))
        ours, theirs = ours.log_softmax(1), theirs.log_softmax(1)
        divergence = float((theirs.exp() * (theirs - ours)).sum(1).mean())
        assert result.report.fidelity.details["kl_divergence"] == pytest.approx(divergence, 1e-3)
        assert result.model.generate(batches[0]["input_ids"], max_new_tokens=2).shape == (8, 26)
    assert_same(snapshot(model), before)
    assert source.model.layers[0].mlp.up_proj.weight.is_meta


def test_no_two_float_blocks_are_in_memory_at_once(tmp_path, monkeypatch):
    (model, batches), loaded, read = llama(), [], Shell.block

    def block(shell, name, *, is_empty=False):
        gc.collect()
        assert is_empty or not any(each() is not None for each in loaded)
        result = read(shell, name, is_empty=is_empty)
        loaded.append(weakref.ref(result.mlp.up_proj.weight))
        return result

    monkeypatch.setattr(Shell, "block", block)
    nc.quantize(on_disk(model, tmp_path), batches[0], batches, bits=4, folder=tmp_path / "blocks")
    assert len(loaded) == 9


class Counting(RefitRounder):
    def __init__(self):
        self.names = []

    def round(self, weight, grid, layer):
        self.names.append(layer.name)
        return super().round(weight, grid, layer)


@pytest.mark.parametrize("method", ["write_block", "write_state"])
def test_a_killed_run_resumes_at_its_last_finished_block(tmp_path, monkeypatch, method):
    model, batches = llama()

    def run(folder):
        rounder = Counting()
        options = {"bits": 4, "algorithm": rounder, "folder": tmp_path / folder}
        return nc.quantize(model, batches[0], batches, **options), rounder.names

    write, calls = getattr(BlockFolder, method), []

    def die_at_the_second(*args):
        if len(calls) == 1:
            raise KeyboardInterrupt
        calls.append(write(*args))

    with monkeypatch.context() as patch:
        patch.setattr(BlockFolder, method, die_at_the_second)
        with pytest.raises(KeyboardInterrupt):
            run("killed")
    (resumed, solved), (straight, _) = run("killed"), run("straight")
    assert {name.split(".")[2] for name in solved} == {"1", "2"}
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    assert str(resumed.report) == str(straight.report)
    assert run("killed")[1] == []


def test_a_folder_of_another_run_or_a_damaged_one_is_refused(tmp_path):
    model, batches = llama()
    other = copy.deepcopy(model)
    other.model.layers[1].mlp.up_proj.weight.data *= 2
    nc.quantize(model, batches[0], batches, folder=tmp_path)
    for cause, *arguments, bits in [
        ("'bits'", model, batches[0], batches, 4),
        ("'data'", model, batches[0], batches[::-1], 8),
        ("'model'", other, batches[0], batches, 8),
    ]:
        with pytest.raises(nc.ConfigError, match=f"differs in {cause}"):
            nc.quantize(*arguments, bits=bits, folder=tmp_path)
    for name in ("block-0001.safetensors", "progress.pt"):
        content = bytearray((tmp_path / name).read_bytes())
        content[len(content) // 2] ^= 1
        (tmp_path / name).write_bytes(content)
        with pytest.raises(nc.ConfigError, match=f"{name}'.* is damaged"):
            nc.quantize(model, batches[0], batches, folder=tmp_path)


class WithLongSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](first)) + first


class Remembering(nn.Sequential):
    def forward(self, x, memo):
        first = memo["first"] if memo.pop("is_later", False) else x
        memo.update(first=first)
        return super().forward(x + first)


class WithSharedDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Remembering(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        memo = {}
        for block in self.blocks:
            x, memo["is_later"] = block(x, memo), True
        return x


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (WithLongSkip, "other outputs"),
        (WithSharedDict, "what earlier blocks stored"),
        (lambda: nn.Linear(8, 8), "no stack"),
    ],
)
def test_a_model_that_cant_go_block_by_block_is_refused_at_once(tmp_path, build, cause):
    with pytest.raises(nc.ConfigError, match=cause):
        nc.quantize(build(), torch.randn(4, 8), folder=tmp_path / "blocks")
    assert not (tmp_path / "blocks").exists()


@pytest.mark.parametrize(
    ("algorithm", "entry"),
    [
        ("refit", {"op_types": ["Linear"], "op_partial_names": ["layers"], "pattern": "2:4"}),
        ("wanda", {"op_names": ["*.mlp.*_proj"], "sparsity": 0.5}),
        ("refit_filter", {"op_names": ["*.up_proj", "*.gate_proj"], "sparsity": 0.5}),
    ],
)
def test_pruning_by_block_matches_pruning_in_memory(tmp_path, algorithm, entry):
    model, batches = llama()
    unseen, source = batches.pop(), on_disk(model, tmp_path)
    options = {"pruning_algorithm": algorithm, "validation": [unseen], "folder": tmp_path / "b"}
    result = nc.prune_by_block(source, unseen, batches, [entry], **options)
    pruner = nc.OneshotPruner(copy.deepcopy(model), [entry], algorithm, dummy_input=unseen)
    whole = pruner.compress(batches)
    assert result.report.sparsity == pruner.report().sparsity == 0.5
    assert error(result.model, model, unseen) == pytest.approx(error(whole, model, unseen), 0.05)
    assert result.model.config.intermediate_size == (64 if algorithm == "refit_filter" else 128)
    nc.export_pretrained(result.model, tmp_path / "out")
    assert (
        error(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out"), result.model, unseen)
        < 1e-3
    )


def test_an_ordinary_pruner_says_what_to_use_for_a_model_on_disk(tmp_path):
    with pytest.raises(nc.ConfigError, match="offloaded; use prune_by_block"):
        nc.LevelPruner(on_disk(llama()[0], tmp_path), [{"op_types": ["Linear"], "sparsity": 0.5}])
