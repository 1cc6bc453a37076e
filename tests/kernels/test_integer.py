"""The integer kernel, against exact arithmetic, on each instruction set that can run here."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from nni_compress.kernels import native
from nni_compress.kernels.integer import operators
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.activations import own_ranges
from nni_compress.quantized.operations import FUSED
from nni_compress.rounders.grid import Grid
from nni_compress.runtimes.pair_limit import PairLimit
from tests.kernels import emulation

SETS = native.usable_sets(operators.KERNEL)
pytestmark = pytest.mark.skipif(not SETS, reason="there is no kernel here")
FORMATS = {4: Int4(), 8: Int8()}
UNIT = torch.tensor([1.0, 0.0])


@pytest.fixture(autouse=True, scope="module", params=sorted({*SETS, emulation.ARM_DOT}))
def _each_instruction_set(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param not in SETS:
            emulation.use_arm(patch, tmp_path_factory.mktemp("arm"))
        patch.setattr(operators, "INSTRUCTIONS", request.param)
        patch.setattr(operators, "_WORK_FOR_A_THREAD", 1)
        threads = torch.get_num_threads()
        torch.set_num_threads(3)
        yield
        torch.set_num_threads(threads)


def integers(shape, bits=8):
    """Random weights that reach the limits of their grid."""
    format = FORMATS[bits]
    drawn = torch.randint(-2 * format.high, 2 * format.high, shape).flatten(1).float()
    return PairLimit(shape).enforced(format.round(drawn)).to(torch.int8)


def product(x, weight, window=(), output_range=None, input_range=UNIT, bias=None, bits=8):
    codes, scales = FORMATS[bits].pack(weight), torch.ones(len(weight), 1)
    return operators.integer_product(
        x, codes, window, output_range, scales, bias, None, input_range
    )


@settings(max_examples=40)
@given(st.integers(0, 40), st.integers(1, 300), st.integers(1, 150), st.sampled_from([4, 8]))
def test_a_linear_layer_is_exact(tokens, inputs, outputs, bits):
    weight, zero = integers((outputs, inputs), bits), int(torch.randint(256, ()))
    x = torch.randint(-300, 300, (tokens, inputs))
    y = product(x.float(), weight, input_range=torch.tensor([1.0, zero]), bits=bits)
    assert y.long().equal(x.clamp(-zero, 255 - zero) @ weight.long().T)


PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))
GROUPS = st.sampled_from([1, 1, 2, 3, "depthwise", "depthwise"])
SIDES = st.tuples(st.integers(0, 2), st.integers(0, 2))


@settings(max_examples=90)
@given(st.integers(1, 21), st.integers(1, 70), PAIRS, PAIRS, PAIRS, SIDES, SIDES, GROUPS)
def test_a_convolution_is_exact(channels, outputs, kernel, stride, dilation, before, after, groups):
    if groups == "depthwise":
        channels, outputs, groups = 1, outputs, outputs
    else:
        outputs *= groups
    weight = integers((outputs, channels, *kernel))
    x = torch.randint(-9, 247, (2, groups * channels, 9, 8))
    window = [*kernel, *stride, *dilation, *before, *after, groups]
    y = product(x.float().permute(0, 2, 3, 1), weight, window, input_range=torch.tensor([1.0, 9]))
    padded = F.pad(x, [before[1], after[1], before[0], after[0]]).double()
    filters = weight.view(outputs, channels, *kernel).double()
    expected = F.conv2d(padded, filters, None, stride, 0, dilation, groups)
    assert y.permute(0, 3, 1, 2).equal(expected.float())


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("groups", [1, 19])
def test_an_activation_is_applied_before_the_rounding(name, groups):
    weight, x = integers((19, 19 // groups, 3, 3)), torch.rand(2, 7, 9, 19) * 99
    window, scales = [3, 3, *[1] * 8, groups], torch.full((19, 1), 2e-4 * groups**0.5)
    arguments = scales, torch.randn(19), None, None, False, name
    floats = operators.integer_product(x, weight, window, None, *arguments)
    y = operators.integer_product(x, weight, window, torch.tensor([0.04, 10]), *arguments)
    assert floats.min() < -3 < 6 < floats.max()
    assert (y - (getattr(F, name)(floats) / 0.04 + 10).clamp(0, 255)).abs().max() < 0.501


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_saturate_in_sixteen_bits(sign):
    grid, weight = Grid(Int8(), constraint=PairLimit((4, 64))), torch.full((4, 64), sign * 1.0)
    rounded = grid.legal(grid.nearest(weight, scales := grid.scales(weight)), scales, weight)
    y = product(torch.full((7, 64), 255.0), rounded) * scales.T
    torch.testing.assert_close(y, torch.full((7, 4), sign * 255.0 * 64), rtol=0.01, atol=0)


@settings(max_examples=20)
@given(st.integers(1, 700), st.integers(1, 100), st.booleans())
def test_each_token_is_rounded_in_its_own_range(tokens, inputs, has_factors):
    x = torch.randn(tokens, inputs) * 10 ** torch.randn(tokens, 1) + torch.randn(tokens, 1)
    weight, scales, bias = integers((19, inputs)), torch.rand(19, 1), torch.randn(19)
    factors = torch.rand(inputs) + 0.5 if has_factors else None
    y = operators.integer_product(x, weight, [], None, scales, bias, factors, None)
    x = x * factors if has_factors else x
    step, zero = own_ranges(x, 1).unbind(-1)
    sums = (x * (1 / step)).round().clamp(-zero, 255 - zero).double() @ weight.double().T
    torch.testing.assert_close(y, (sums * step * scales.T + bias).float())


def test_bytes_go_out_and_come_in_as_their_floats_would():
    x, first, second = torch.rand(5, 33) * 255, integers((70, 33)), integers((9, 70))
    between = torch.tensor([512.0, 0])
    rounded = product(x, first, output_range=between)
    assert rounded.equal((product(x, first) / 512).round().clamp(0, 255).byte())
    through_floats = product(product(x, first), second, input_range=between)
    assert product(rounded, second, input_range=between).equal(through_floats)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("input_range", [UNIT, None])
def test_a_token_that_is_not_finite_gives_nan_and_spares_the_others(fault, input_range):
    x, weight = torch.rand(3, 21) * 99, integers((5, 21))
    expected = product(x, weight, input_range=input_range)
    x[1, 20], expected[1] = fault, torch.nan
    torch.testing.assert_close(
        product(x, weight, input_range=input_range), expected, equal_nan=True
    )


@settings(max_examples=40)
@given(st.integers(0, 12), st.integers(1, 3), st.integers(1, 5), st.integers(1, 300), st.booleans())
def test_float_inputs_meet_the_exact_weights(tokens, vectors, groups, outputs, is_narrow):
    bits, inputs = 4 if is_narrow else 8, 16 * vectors * groups
    weight, scales = integers((outputs, inputs), bits), torch.randint(1, 4, (outputs, groups))
    x, bias = torch.randint(-9, 9, (tokens, inputs)), torch.randint(99, (outputs,))
    codes = FORMATS[bits].pack(weight)
    y = operators.expanded_product(x.float(), codes, scales.bfloat16(), bias.float())
    assert y.long().equal(x @ (weight * scales.repeat_interleave(16 * vectors, 1)).T + bias)


def test_tensors_that_do_not_fit_are_refused_before_the_kernel_reads_them():
    with pytest.raises(ValueError, match="don't fit"):
        product(torch.ones(2, 8), integers((4, 8)), bias=torch.ones(3))
    with pytest.raises(ValueError, match="don't fit"):
        operators.expanded_product(torch.ones(1, 32), integers((4, 16)), torch.ones(4, 1), None)
