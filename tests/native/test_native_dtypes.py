"""The 16-bit dtypes: their conversions, and the bfloat16 dot-product kernels."""

import ctypes
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from contract import StackCase, assert_layer_accurate, assert_stack_accurate, layer_cases, stack_cases
from hypothesis import given
from hypothesis import strategies as st
from plan_overrides import force_rewrites, prefer_variants

from xdeepfm_kernels import CIN, available_backends, cin_layer, use_backend
from xdeepfm_kernels.backends import select_backend
from xdeepfm_kernels.backends.cpu import native
from xdeepfm_kernels.backends.cpu.cost_model import KernelVariant

parametrize_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
parametrize_bf16_dot_variant = pytest.mark.parametrize(
    "variant", [KernelVariant.DENSE, KernelVariant.SPARSE_INPUT], ids=lambda variant: variant.name
)


@parametrize_16_bit_dtype
@pytest.mark.parametrize("backend", available_backends()[:-1])
@pytest.mark.parametrize("factor", [1, 1.5, 1.25, 0.4375, 2**-7, 3 * 2**9])
def test_dtype_conversion_matches_pytorch_for_every_bit_pattern(dtype, backend, factor):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).view(-1, 1, 16)
    with use_backend(backend):
        actual = cin_layer(x, torch.ones_like(x), torch.full((1, 1, 1), factor, dtype=dtype))
    exact = x.float() * factor
    is_flushed = torch.minimum(x.float().abs(), exact.abs()) < torch.finfo(torch.float32).tiny
    expected = exact.masked_fill(is_flushed, 0).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@parametrize_16_bit_dtype
def test_16_bit_tensors_are_not_copied_to_float32(dtype):
    cin, x0 = CIN(9, (8, 8), bias=True, activation="relu").to(dtype), torch.ones(50, 9, 4, dtype=dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        cin(x0.requires_grad_()).backward(torch.ones(50, 16, dtype=dtype))
    converted_shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert converted_shapes == [[50, 16]] * 2  # the pooled output and its gradient


@pytest.fixture(scope="module")
def bf16_dot_backend(tmp_path_factory):
    """Install the kKR = 2 kernels, with the dot-product instruction emulated, as backend "cpu"."""
    library = tmp_path_factory.mktemp("bf16_dot") / "bf16_dot.so"
    source = 'constexpr int kLanes = 4, kRegisters = 32, kKR = 2;\n#include "kernels.h"\n'
    source += 'extern "C" const Kernels* get_kernels() { return &kKernels; }'
    flags = ["-std=c++17", "-Og", "-shared", "-fPIC", f"-I{Path(__file__).parents[2] / 'csrc'}"]
    subprocess.run(["c++", *flags, "-x", "c++", "-", "-o", library], input=source, text=True, check=True)
    get_kernels = ctypes.CDLL(library).get_kernels
    get_kernels.restype = ctypes.POINTER(native.Kernels)
    backend = select_backend("cpu", torch.device("cpu"), torch.bfloat16)
    with mock.patch.dict(backend.kernels, {torch.bfloat16: get_kernels().contents}):
        yield "cpu"


@given(case=layer_cases(torch.bfloat16))
def test_bf16_dot_layer_is_within_tolerance(bf16_dot_backend, case):
    assert_layer_accurate(case, bf16_dot_backend, dtype=torch.bfloat16)


@parametrize_bf16_dot_variant
@given(
    case=stack_cases(torch.bfloat16, width=40),
    rewrites=st.tuples(*[st.booleans()] * 4),
    autocast=st.booleans(),
)
def test_bf16_dot_stack_is_within_tolerance(bf16_dot_backend, variant, case, rewrites, autocast):
    with prefer_variants(variant), force_rewrites(*rewrites):
        assert_stack_accurate(case, bf16_dot_backend, dtype=torch.bfloat16, autocast=autocast)


@parametrize_bf16_dot_variant
@pytest.mark.parametrize("sizes", [(7, 3, 3, (5, 701)), (3, 515, 3, (3, 5)), (203, 5, 3, (35, 3))], ids=str)
def test_bf16_dot_stack_is_within_tolerance_beyond_block_sizes(bf16_dot_backend, variant, sizes):
    with prefer_variants(variant):
        assert_stack_accurate(StackCase(*sizes, relu=True), bf16_dot_backend, dtype=torch.bfloat16)
