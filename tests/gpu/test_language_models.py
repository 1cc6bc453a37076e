import copy

import pytest
import torch

import nni_compress as nc
from nni_compress.execution.batches import to_device
from tests import zoo
from tests.blockwise.test_by_block import Counting, error, llama, on_disk
from tests.gpu.support import GPU, devices_of
from tests.support import assert_same, zeros
from tests.surgery import test_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")


class Watching(Counting):
    def round(self, weight, grid, layer):
        assert weight.is_cuda
        return super().round(weight, grid, layer)


def test_a_model_on_disk_is_solved_on_the_gpu_and_ends_on_the_cpu(tmp_path):
    model, (*batches, unseen) = llama()
    source, rounder = on_disk(model, tmp_path / "dense"), Watching()
    options = {"bits": 4, "algorithm": rounder, "folder": tmp_path / "blocks"}
    first, resumed = (nc.quantize(source, batches[0], batches, **options).model for _ in "12")
    assert sum(".layers." in name for name in rounder.names) == 3 * 7
    assert devices_of(first) == {"cpu"}
    assert error(first, resumed, unseen) == 0
    whole = nc.quantize(model, batches[0], batches, bits=4).model
    assert error(first, model, unseen) < 1.2 * error(whole, model, unseen)


@pytest.mark.parametrize("masker", ["sparsegpt", "refit", "refit_filter"])
def test_a_model_on_the_gpu_is_pruned_block_by_block(masker, tmp_path):
    model, (*batches, unseen) = llama()
    config, whole = [{"op_names": ["*.up_proj"], "sparsity": 0.5}], copy.deepcopy(model)
    nc.OneshotPruner(whole, config, masker, dummy_input=batches[0]).compress(batches)
    source = copy.deepcopy(model).to(GPU)
    small = nc.prune_by_block(
        source, batches[0], batches, config, pruning_algorithm=masker, folder=tmp_path
    ).model
    weight = small.model.layers[2].mlp.up_proj.weight
    assert weight.numel() - zeros(weight) == 64 * 64
    assert error(small, model, unseen) < 1.2 * error(whole, model, unseen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_four_bits_generate_and_are_exported_from_the_gpu(dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, batches = llama()
    small = nc.quantize(model.to(GPU, dtype), batches[0], batches, bits=4).model
    assert small.generate(**to_device(batches[0], GPU), max_new_tokens=2).shape == (8, 26)
    assert nc.export_pretrained(small, tmp_path).was_run
    assert devices_of(small) == {"cuda"}


def test_a_vocabulary_is_trimmed_as_on_the_cpu():
    tokenizer = test_vocabulary.tokenizer_of("bpe")
    model, corpus = test_vocabulary.model_for(tokenizer), test_vocabulary.CORPUS
    expected = nc.trim_vocabulary(model, tokenizer, corpus).model.to(GPU)
    small = nc.trim_vocabulary(model.to(GPU), tokenizer, corpus).model
    assert_same(small.state_dict(), expected.state_dict())
    assert zoo.parameters(small) < zoo.parameters(model)
