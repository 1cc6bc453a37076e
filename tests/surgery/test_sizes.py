"""Sizes that models keep in attributes and configs follow the cut, and come back from a file."""

import copy

import pytest
import torch
import transformers
from torch import nn

import nni_compress as nc
from nni_compress.formats.model_file import read_model_file
from tests.support import default
from tests.zoo import relative_error

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TOKENS = {"input_ids": torch.arange(14).view(2, 7)}


def shrunk(model, example, config_list=None):
    nc.L1FilterPruner(model.eval(), config_list or default(0.5), dummy_input=example).compress()
    return nc.shrink(model, example).model


def reloaded(small, fresh, folder):
    nc.save(small, folder / "small")
    return nc.load(fresh, folder / "small").eval()


@pytest.mark.filterwarnings("error")
def test_a_norm_without_tensors_knows_its_width():
    model = nn.Sequential(nn.Conv1d(1, 8, 1), nn.InstanceNorm1d(8), nn.Conv1d(8, 2, 1))
    assert shrunk(model, torch.randn(2, 1, 9))[1].num_features == 4


def test_a_size_of_minus_one_stays_and_an_old_file_that_changed_it_loads(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(5, 32), nn.Unflatten(1, (-1, 2, 2)), nn.Conv2d(8, 2, 1))

    small = shrunk(build(), x := torch.randn(2, 5))
    assert reloaded(small, build(), tmp_path)[1].unflattened_size == (-1, 2, 2)
    file = read_model_file(tmp_path / "small")
    edit = {"name": "1.unflattened_size", "dense": [-1, 2, 2], "value": [4, 2, 2]}
    file.manifest["edits"].append({"edit": "set_attribute", **edit})
    file.write(tmp_path / "small")
    assert nc.load(build(), tmp_path / "small")(x).equal(small(x))


@pytest.mark.parametrize("layers", ["*", "1"], ids=["every layer", "one layer"])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_heads_that_are_sliced_by_position(layers, key_heads, tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": key_heads}
    config = transformers.Phi3Config(**SIZES, **heads, pad_token_id=0, initializer_range=0.2)
    model = transformers.Phi3ForCausalLM(config)
    small = shrunk(model, TOKENS, [{"op_names": [f"*.{layers}.*.qkv_proj"], "sparsity": 0.5}])
    assert small.model.layers[1].self_attn.o_proj.in_features == 16
    assert relative_error(small(**TOKENS).logits, model(**TOKENS).logits) < 1e-5
    again = reloaded(small, transformers.Phi3ForCausalLM(config), tmp_path)
    assert again(**TOKENS).logits.equal(small(**TOKENS).logits)
    assert type(config.num_attention_heads) is int
    assert config.num_attention_heads == 4


def test_load_leaves_a_shared_config_alone(tmp_path):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4)
    before = copy.deepcopy(config)
    small = shrunk(transformers.LlamaForCausalLM(config), TOKENS)
    again = reloaded(small, transformers.LlamaForCausalLM(config), tmp_path)
    assert (config.intermediate_size, config.num_attention_heads) == (before.intermediate_size, 4)
    assert again.config.intermediate_size == 32
    assert again.model.layers[0].mlp.config is again.config


def test_a_feature_pyramid_shrinks_through_roi_align():
    from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid, self.head = FeaturePyramidNetwork([3, 3], 16), nn.Linear(16 * 9, 2)
            self.pool = MultiScaleRoIAlign(
                ["fine", "coarse"], 3, 2, canonical_scale=8, canonical_level=1
            )

        def forward(self, x):
            features = self.pyramid({"fine": x, "coarse": x[..., ::2, ::2]})
            boxes = torch.tensor([[0.0, 0, 4, 4], [1, 2, 15, 14]])
            return self.head(self.pool(features, [boxes], [(16, 16)]).flatten(1))

    model, x = Detector(), torch.randn(1, 3, 16, 16)
    small = shrunk(model, x)
    assert small.head.in_features == 8 * 9
    assert relative_error(small(x), model(x)) < 1e-5
