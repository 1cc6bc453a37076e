import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import nni_compress as nc
from tests.support import default, mlp, named, zeros


class Sub(nn.Linear):
    pass


def zoo():
    return named(
        embed=nn.Embedding(9, 4),
        block=named(conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4), act=nn.PReLU(4)),
        attn=nn.MultiheadAttention(4, 2),
        rnn=nn.GRU(4, 4),
        head=Sub(4, 2),
    )


def selected(model, *entries, masker="level"):
    config = [e if e.get("exclude") else {"sparsity": 0.5} | e for e in entries]
    wrappers = nc.OneshotPruner(model, config, masker).get_modules_wrapper()
    return [wrapper.tensor_fqn.removesuffix(".weight") for wrapper in wrappers]


ATTENTION = ["attn.in_proj_weight", "attn.out_proj"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"op_types": ["default"]}, ["embed", "block.conv", "block.act", *ATTENTION, "head"]),
        ({"op_types": "Linear"}, ["attn.out_proj", "head"]),
        ({"op_types": ["MultiheadAttention"]}, ATTENTION),
        ({"op_types": ["GRU", "Conv3d"]}, ["rnn.weight_ih_l0", "rnn.weight_hh_l0"]),
        ({"op_names": ["block.bn", "attn"]}, ["block.bn", *ATTENTION]),
        ({"op_names": ["block.*"]}, ["block.conv", "block.act"]),
        ({"op_names": ["*.bn"]}, ["block.bn"]),
        ({"op_partial_names": ["ock"], "op_types": ["BatchNorm2d"]}, ["block.bn"]),
        ({"op_partial_names": ["conv"], "op_names": ["head"]}, ["block.conv", "head"]),
        ({"tensor_fqn": "rnn.weight_hh_l0"}, ["rnn.weight_hh_l0"]),
        ({"tensor_fqn": ["*.bias"], "op_types": ["Conv2d"]}, ["block.conv.bias"]),
        ({"op_names": ["head"], "exclude": False, "sparsity": 0.5}, ["head"]),
    ],
)
def test_selectors(entry, expected):
    assert selected(zoo(), entry) == expected


def test_default_is_what_has_filters_for_a_filter_masker():
    entries = {"op_types": ["default"]}, {"op_names": ["head"], "exclude": True}
    assert selected(zoo(), *entries, masker="l1") == ["block.conv", *ATTENTION]


def test_excluding_a_container_excludes_its_layers():
    exclusion = {"op_names": ["block", "attn"], "exclude": True}
    assert selected(zoo(), {"op_types": ["default"]}, exclusion) == ["embed", "head"]


@given(
    st.lists(
        st.tuples(
            st.sets(st.sampled_from("abcd"), min_size=1),
            st.sampled_from(["op_names", "op_partial_names", "tensor_fqn"]),
            st.none() | st.floats(0, 1),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_last_matching_entry_wins(entries):
    config, expected = [], {}
    for names, key, sparsity in entries:
        chosen = [f"{name}.weight" if key == "tensor_fqn" else name for name in sorted(names)]
        config.append(
            {key: chosen} | ({"exclude": True} if sparsity is None else {"sparsity": sparsity})
        )
        expected |= dict.fromkeys(names, sparsity)
    pruner = nc.LevelPruner(named(**{name: nn.Linear(2, 2) for name in "abcd"}), config)
    assert [(w.name, w.config["sparsity"]) for w in pruner.get_modules_wrapper()] == sorted(
        item for item in expected.items() if item[1] is not None
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"op_names": ["head", "block.cnv"]}, "'block.cnv'.*did you mean 'block.conv'"),
        ({"op_names": ["haed"], "exclude": True}, "did you mean 'head'"),
        ({"op_partial_names": ["blok"]}, "did you mean 'block'"),
        ({"op_types": ["Conv2D"]}, "did you mean 'Conv2d'"),
        ({"tensor_fqn": "head.wieght"}, "did you mean 'head.weight'"),
        ({"op_names": ["block"]}, r"write 'block\.\*'"),
        ({"op_types": ["Conv3d"]}, "matches no weight"),
        ({"op_types": ["Conv2d"], "op_names": ["head"]}, "matches no weight"),
    ],
)
def test_what_the_model_lacks_is_an_error(entry, message):
    with pytest.raises(nc.ConfigError, match=message):
        selected(zoo(), entry)


@pytest.mark.parametrize(
    ("pruner", "keys"),
    [
        (nc.AGPPruner, {"final_sparsity": 0.5, "end_epoch": 1}),
        (nc.LotteryTicketPruner, {"sparsity": 0.5, "prune_iterations": 1}),
        (nc.L1FilterPruner, {"sparsity": 0.5}),
    ],
)
def test_every_pruner_takes_an_exclusion(pruner, keys):
    config = [{"op_types": ["default"], **keys}, {"op_names": ["fc2"], "exclude": True}]
    assert [w.name for w in pruner(mlp(), config, None).get_modules_wrapper()] == ["fc1"]


class TestTies:
    @pytest.fixture
    def model(self):
        model = named(embed=nn.Embedding(10, 4), lm_head=nn.Linear(4, 10, bias=False))
        model.lm_head.weight = model.embed.weight
        return model

    def test_one_mask_counted_once(self, model):
        pruner = nc.LevelPruner(model, default(0.5), global_sort=True)
        pruner.compress()
        assert (len(pruner.masks), len(pruner.report()), zeros(model.embed.weight)) == (1, 1, 20)
        assert model.lm_head.weight is model.embed.weight
        assert pruner.wrapper("lm_head") is pruner.wrapper("embed")

    def test_selecting_one_and_excluding_the_other_is_explained(self, model):
        with pytest.raises(nc.ConfigError, match="'lm_head.weight'.*'embed.weight'.*tied"):
            selected(model, {"op_types": ["default"]}, {"op_names": ["embed"], "exclude": True})

    def test_the_report_says_that_the_other_is_cut_too(self, model):
        pruner = nc.LevelPruner(model, [{"op_names": ["lm_head"], "sparsity": 0.5}])
        pruner.compress()
        assert "tied to embed.weight, which is cut too" in str(pruner.report())


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (parametrizations.spectral_norm, "remove_parametrizations"),
        (nn.utils.spectral_norm, "remove_spectral_norm"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.1), "prune.remove"),
        (lambda layer: layer.to("meta"), "meta device"),
        (lambda _: nn.LazyLinear(4), "run the model once"),
        (lambda _: torch.ao.nn.quantized.dynamic.Linear(16, 4), "quantised"),
    ],
)
def test_a_weight_that_cannot_hold_zeros_is_never_silently_dense(spoil, remedy):
    model = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of these are deprecated
        model.fc2 = spoil(model.fc2)
    with pytest.raises(nc.ConfigError, match=f"'fc2.weight'.*{remedy}"):
        nc.LevelPruner(model, default(0.5))
    exclusion = {"op_names": ["fc2"], "exclude": True}
    assert selected(model, {"op_types": ["default"]}, exclusion) == ["fc1"]


def test_an_unmerged_lora_layer_warns():
    import peft

    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["fc1"]))
    with pytest.warns(UserWarning, match="fc1.*merge_and_unload"):
        nc.LevelPruner(model, default(0.5))
    assert selected(model.merge_and_unload(), {"op_types": ["default"]}) == ["fc1", "fc2"]
