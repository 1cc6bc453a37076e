"""`quantize`: its choices, its rounders, its result as an ordinary model, and bad input."""

import copy
import io

import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.quantizers.support import error, modes, quantized
from tests.support import assert_same, cnn, default, mlp, named, snapshot, traces_of_pruning
from tests.surgery.support import Net

ALGORITHMS = ["nearest", "gptq", "refit"]


def deep():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.GELU()))).eval()


def correlated(count):
    mixing = torch.randn(12, 64, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 12) @ mixing + 1 + torch.randn(count, 64) / 10


@torch.no_grad()
def test_each_rounder_beats_the_one_before_on_new_samples():
    model, batches, others = deep(), correlated(4096).split(512), correlated(512)
    results = [nc.quantize(model, others, batches, bits=4, algorithm=each) for each in ALGORITHMS]
    nearest, gptq, refit = (error(result.model(others), model(others)) for result in results)
    assert refit < 0.95 * gptq < 0.7 * nearest


@torch.no_grad()
def test_biases_make_up_for_the_mean_error():
    model, x = nn.Linear(64, 32), correlated(4096)
    plain, corrected = (
        (nc.quantize(model, x, data, bits=4, algorithm="nearest").model(x) - model(x))
        .mean(0)
        .norm()
        for data in (None, [x])
    )
    assert corrected < plain / 100


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("cut", [{"sparsity": 0.7}, {"pattern": "2:4"}])
def test_zeros_stay_zeros(algorithm, bits, cut):
    model = nc.LevelPruner(deep(), [{"op_types": ["Linear"]} | cut]).compress()
    small = nc.quantize(model, x := correlated(512), [x], bits=bits, algorithm=algorithm).model
    assert not any(
        a.weight[b.weight == 0].any() for a, b in zip(small[::2], model[::2], strict=True)
    )
    assert traces_of_pruning(small) == []


class TestOwnRounder:
    def test_it_gets_its_statistics_and_cannot_leave_the_grid(self):
        class Count(nc.Statistic):
            observes = "inputs"

            def update(self, rows):
                self.add(rows=len(rows))

        class Huge(nc.WeightRounder):
            statistics = {"count": Count}

            def round(self, weight, grid, layer):
                assert layer.statistics["count"]["rows"] == 9
                return torch.full_like(weight, 99), grid.scales(weight)

        model, x = nn.Linear(8, 4), torch.randn(9, 8)
        model.weight.data[0, 0] = 0
        with pytest.warns(UserWarning, match="badly damaged"):
            weight = nc.quantize(model, x, [x], bits=4, algorithm=Huge).model.weight
        assert (weight / weight.scales).round().unique().tolist() == [0, 7]

    def test_a_wrong_shape_is_named(self):
        class Flat(nc.WeightRounder):
            def round(self, weight, grid, layer):
                return weight, grid.scales(weight).flatten()

        with pytest.raises(nc.ConfigError, match=r"'fc1', Flat must .* scales of \[16, 1\]"):
            nc.quantize(mlp(), torch.randn(2, 8), algorithm=Flat())


class TestChoices:
    def test_convolutions_are_static_and_linear_layers_dynamic(self):
        result = quantized(cnn(), (4, 5, 5), activations="auto", algorithm="refit")
        assert modes(result) == {"conv1": "static", "conv2": "static", "fc": "dynamic"}
        assert set(modes(nc.quantize(cnn(), torch.randn(2, 4, 5, 5))).values()) == {"dynamic"}

    @pytest.mark.filterwarnings("ignore:the quantised model is badly damaged")
    @torch.no_grad()
    def test_outlier_channels_move_into_the_weights_or_stay_floats(self):
        model, x = nn.Linear(64, 32), torch.randn(512, 64)
        x[:, :3], model.weight[:, :3] = x[:, :3] * 100, model.weight[:, :3] / 100
        plain, balanced, without_data = (
            nc.quantize(model, x, activations="dynamic"),
            nc.quantize(model, x, [x], algorithm="nearest"),
            nc.quantize(model, x),
        )
        assert "outliers moved" in str(balanced.report)
        assert error(balanced.model(x), model(x)) < error(plain.model(x), model(x)) / 5
        assert "too much noise" in str(without_data.report)

    @pytest.mark.filterwarnings("ignore:the quantised model is badly damaged")
    @torch.no_grad()
    def test_a_tied_head_survives_outliers_that_shift_all_its_logits_alike(self):
        """As in GPT-2, where they hide that the differences between the logits are lost."""
        table, head, offsets = nn.Embedding(200, 64), nn.Linear(64, 200, False), torch.zeros(64)
        head.weight, offsets[:2], table.weight[:, :2] = table.weight, 300, 1
        model = Net(
            lambda m, x: m.head(m.table(x) / 8 + offsets).softmax(-1), table=table, head=head
        )
        tokens = torch.randint(200, (512,))
        plain = nc.quantize(model, tokens, [tokens], activations=None).model
        assert error(
            nc.quantize(model, tokens, [tokens]).model(tokens), model(tokens)
        ) < 1.1 * error(plain(tokens), model(tokens))

    def test_a_config_list_has_nnis_keys(self):
        config_list = [
            {"op_types": ["Conv2d"], "quant_types": ["weight"], "quant_bits": {"weight": 4}},
            {"op_names": ["fc"], "quant_types": ["weight", "input", "output"], "quant_bits": 8},
            {"op_names": ["conv1"], "exclude": True},
        ]
        result = quantized(cnn(), (4, 5, 5), 0.1, activations="auto", config_list=config_list)
        rows = [(row.name, row.bits, row.activations) for row in result.report]
        assert rows == [("conv2", 4, None), ("fc", 8, "dynamic")]
        steps = result.model(torch.randn(4, 4, 5, 5)) / result.model.fc.weight.output_range[0]
        torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
        assert "stay floats" in str(result.report)

    @pytest.mark.parametrize("algorithm", ALGORITHMS)
    def test_a_layer_that_the_data_never_reaches_is_quantised_and_named(self, algorithm):
        model = Net(lambda m, x: m.a(x) if len(x) != 5 else m.b(x), a=mlp(), b=mlp())
        notes = {r.name: r.note for r in quantized(model, (8,), algorithm=algorithm).report}
        assert "never reached" in notes["b.fc1"]


class TestTheResult:
    @pytest.fixture
    def model(self):
        return quantized(cnn(), (4, 5, 5)).model

    def test_the_given_model_is_unchanged(self):
        before = snapshot(model := cnn())
        result = nc.quantize(model, x := torch.randn(8, 4, 5, 5), [x])
        assert_same(snapshot(model), before)
        assert (model.training, traces_of_pruning(model)) == (True, [])
        assert (type(result.model.conv1), result.report.fidelity.samples) == (nn.Conv2d, 8)

    def test_it_copies_pickles_and_takes_a_state_dict(self, model):
        expected, other = model(x := torch.randn(3, 4, 5, 5)), quantized(cnn(), (4, 5, 5)).model
        torch.save(model, file := io.BytesIO())
        assert not other(x).equal(expected)
        other.load_state_dict(model.state_dict())
        unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with torch.inference_mode():
            assert all(m(x).equal(expected) for m in (copy.deepcopy(model), unpickled, other))

    def test_another_dtype_leaves_the_integers_and_scales_alone(self, model):
        expected, scales = model(x := torch.randn(3, 4, 5, 5)), model.fc.weight.scales.clone()
        assert error(model.half()(x.half()), expected) < 0.01
        assert (model.fc.weight.dtype, model.fc.weight.scales.equal(scales)) == (torch.half, True)
        assert model.to("meta").fc.weight.device.type == "meta"

    @pytest.mark.parametrize("options", [{}, {"bits": 4, "activations": None}])
    def test_it_compiles_whole(self, options):
        model, x = quantized(cnn(), (4, 5, 5), 0.2, **options).model, torch.randn(3, 4, 5, 5)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), model(x))

    def test_gradients_reach_the_input(self, model):
        x = torch.randn(64, 4, 5, 5, requires_grad=True)
        ours, exact = (torch.autograd.grad(m(x).sum(), x)[0] for m in (model, nc.dequantize(model)))
        assert error(ours, exact) < 0.2

    def test_only_its_float_form_trains_or_is_pruned(self, model):
        x = torch.randn(3, 4, 5, 5)
        calls = {nc.LevelPruner: default(0.5), nc.QATQuantizer: None, nc.quantize: x, nc.shrink: x}
        for call, argument in calls.items():
            with pytest.raises(nc.ConfigError, match="is quantised.*dequantize"):
                call(model, argument)
        floats = nc.LevelPruner(nc.dequantize(model), default(0.5)).compress()
        floats(x).sum().backward()
        assert floats.conv1.weight.grad.any()
        with pytest.warns(UserWarning, match="no optimizer can change"):
            model.train()(x)

    @pytest.mark.parametrize("name", ["gpt2", "t5", "whisper"])
    def test_a_tied_head_is_stored_once_and_generates(self, name, tmp_path):
        dense = zoo.build(name).eval()
        batches = [zoo.inputs_for(dense, 8) for _ in range(2)]
        small = nc.quantize(dense, batches[0], batches, activations="dynamic").model
        assert error(zoo.run(small, batches[0]), zoo.run(dense, batches[0]).detach()) < 0.05
        nc.save(small, tmp_path / "small")
        with torch.device("meta"):
            fresh = zoo.build(name)
        loaded = nc.load(fresh, tmp_path / "small")
        assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
        prompt = {dense.main_input_name: batches[0][dense.main_input_name], "max_new_tokens": 4}
        assert loaded.generate(**prompt).equal(small.generate(**prompt))

    def test_profile_counts_its_bits_and_bytes(self, tmp_path):
        model, x = named(fc=nn.Linear(256, 256, bias=False)), torch.randn(2, 256)
        costs = nc.profile(small := nc.quantize(model, x, bits=4).model, x)
        nc.save(small, tmp_path / "small")
        (row,) = costs
        assert (row.params, row.macs, row.bits, row.bytes) == (1 << 16, 1 << 17, 4, 256 * (128 + 8))
        assert row.bytes < costs.bytes == (tmp_path / "small").stat().st_size < row.bytes + 1500


def test_sensitivity_covers_bits():
    model, x = named(a=nn.Linear(64, 64), b=nn.Linear(64, 8)), torch.randn(256, 64)
    model.b.weight.data = model.b.weight.data.sign()  # which any number of bits holds well
    first, second = nc.sensitivity(model, x, [x], bits=True)
    assert first.sparsities == (0, 0.75, 0.875)
    assert 100 * first.errors[1] < first.errors[2]
    assert second.errors[1] < first.errors[1] / 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "static"}, "needs calibration data"),
        ({"algorithm": "gptq"}, "'gptq' needs calibration data"),
        ({"algorithm": "gtpq"}, "did you mean 'gptq'"),
        ({"bits": 3}, "must be 8 or 4"),
        ({"calibration": []}, "gave no batches"),
        ({"calibration": [torch.full((4, 8), torch.nan)]}, "inputs of 'fc1' contain NaN"),
        (
            {
                "calibration": [torch.full((4, 8), torch.nan)],
                "bits": 4,
                "activations": None,
                "algorithm": "nearest",
            },
            "contain NaN",
        ),
        ({"config_list": [{"op_names": ["fc3"]}]}, "no such layer"),
        ({"config_list": [{"op_names": ["fc1"], "quant_types": ["input"]}]}, "with 'weight'"),
        ({"config_list": [{"op_names": ["fc1"], "quant_bits": {"input": 4}}]}, "8 for 'input'"),
        ({"config_list": [{"op_types": ["Linear"], "exclude": True}]}, "nothing to quantise"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(nc.ConfigError, match=message):
        nc.quantize(mlp(), torch.randn(2, 8), **options)
