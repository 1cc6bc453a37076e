"""Layers whose own code can't bear a cut: torchvision's Swin, and those under weight norm."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torchvision.models import swin_transformer as swin

import nni_compress as nc
from nni_compress.layers.windows import attend_in_windows
from tests import zoo
from tests.support import assert_same, dead_filters, default, snapshot
from tests.surgery.support import assert_computes_the_same

SECOND = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
NORMS = {"new": nn.utils.parametrizations.weight_norm, "old": nn.utils.weight_norm}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.mark.parametrize("kind", [swin.ShiftedWindowAttention, swin.ShiftedWindowAttentionV2])
@pytest.mark.parametrize("sides", [(8, 12), (7, 9), (3, 10), (4, 4)])
def test_our_attention_in_windows_is_torchvisions(kind, sides):
    layer, image = kind(16, [4, 4], [2, 2], 2), torch.randn(2, *sides, 16)
    nn.init.normal_(layer.qkv.bias)
    torch.testing.assert_close(attend_in_windows(layer, image), layer(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, SECOND])
def test_swin_loses_heads(options, tmp_path):
    def build():
        return swin.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=10, **options)

    model = zoo.enliven(dense := build(), x := zoo.inputs_for(dense))
    nc.L1FilterPruner(model, default(0.5), dummy_input=x).compress()
    small = nc.shrink(model, x).model
    assert [small.features[stage][1].attn.num_heads for stage in (1, 3)] == [1, 2]
    nc.save(small, tmp_path / "small")
    for each in (small, nc.load(build(), tmp_path / "small"), pickle.loads(pickle.dumps(small))):
        assert_computes_the_same(each, model, zoo.inputs_for(model, 3, size=48), 1e-4)


def normed(norm):
    return nn.Sequential(norm(nn.Linear(8, 16)), nn.ReLU(), norm(nn.Linear(16, 4)))


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_weight_normed_layer_is_pruned_and_goes_on_training(norm, tmp_path):
    model, x = normed(norm), torch.randn(32, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    dense = model[0].weight.detach().clone()
    nc.L1FilterPruner(model, [{"op_names": ["0"], "sparsity": 0.5}], optimizer).compress()
    is_kept = model[0].weight.any(1)
    torch.testing.assert_close(model[0].weight[is_kept], dense[is_kept])
    assert "2.weight" not in model.state_dict()

    model(x).square().mean().backward()
    optimizer.step()
    assert len(dead_filters(model[0].weight)) == 8
    assert not torch.allclose(model[0].weight[is_kept], dense[is_kept])
    nc.save(small := nc.shrink(model, x).model, tmp_path / "small")
    assert small[0].out_features == 8
    torch.testing.assert_close(nc.load(normed(norm), tmp_path / "small")(x), model(x))


def test_a_bad_config_leaves_the_weight_norm():
    model = normed(NORMS["new"])
    before = snapshot(model)
    with pytest.raises(nc.ConfigError, match="no such layer"):
        nc.LevelPruner(model, [*default(0.5), {"op_names": ["3"], "exclude": True}])
    assert_same(snapshot(model), before)


@pytest.mark.filterwarnings("ignore:.*(badly damaged|written as floats|takes a byte)")
@pytest.mark.parametrize("how", ["zeros", "filters", "integers"])
def test_wav2vec2_gets_a_stock_folder(how, tmp_path):
    sizes = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
    model = zoo.from_transformers("Wav2Vec2ForCTC", zoo.SMALL | sizes).eval()
    x = zoo.inputs_for(model)
    if how == "zeros":
        small = nc.finalize(nc.LevelPruner(copy.deepcopy(model), default(0.5)).compress())
        small.wav2vec2.encoder.pos_conv_embed.conv.weight.data[..., 0] = 0
    elif how == "filters":
        config = [{"op_partial_names": ["intermediate_dense", "pos_conv"], "sparsity": 0.5}]
        small = nc.shrink(nc.L1FilterPruner(model, config, dummy_input=x).compress(), x).model
    else:
        small = nc.quantize(model, x, activations=None).model
    nc.export_pretrained(small, tmp_path / "folder")
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path / "folder")
    assert zoo.relative_error(zoo.run(loaded, x), zoo.run(small, x)) < 1e-3
