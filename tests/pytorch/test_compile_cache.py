"""Inductor's disk cache outlives a process, and the backend that "auto" selects can change in between."""

from unittest import mock

import pytest
import torch
from subjects import assert_all_close, build_pair, make_input, run_training_step
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from xdeepfm_kernels import backends
from xdeepfm_kernels.backends.cpu import CpuBackend


@pytest.fixture(autouse=True)
def reset_selection():
    yield
    backends.select_backend.cache_clear()


def compile_and_step(model, has_cpp_library):
    """Compile and run a training step with the in-memory caches cleared, as in a new process."""
    torch.compiler.reset()
    backends.select_backend.cache_clear()
    counters.clear()
    get_reason = (
        CpuBackend.get_unsupported_reason if has_cpp_library else lambda *_: "the library was not built"
    )
    with (
        mock.patch.object(CpuBackend, "get_unsupported_reason", get_reason),
        mock.patch.object(CpuBackend, "backward", autospec=True, side_effect=CpuBackend.backward) as backward,
    ):
        return run_training_step(model, make_input(), torch.compile(model, fullgraph=True)), backward.called


@pytest.mark.parametrize(
    "library_states", [(False, True, True), (True, False, False)], ids=["installed", "removed"]
)
def test_compiled_step_follows_change_of_backend(library_states):
    fused, baseline = build_pair("relu")
    # With equal costs both backends get one plan, so only the backend distinguishes the graphs.
    costs = backends.select_backend("cpu", torch.device("cpu"), torch.float32).get_cost_model(
        torch.device("cpu"), torch.float32
    )
    with fresh_cache(), mock.patch.object(backends.PortableBackend, "get_cost_model", return_value=costs):
        for has_cpp_library in library_states:
            results, used_cpp = compile_and_step(fused, has_cpp_library)
            assert_all_close(results, run_training_step(baseline, make_input()))
            assert used_cpp == has_cpp_library
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_compiled_exported_program_is_correct_after_installing_library():
    fused, baseline = build_pair("relu")
    program = torch.export.export(fused, (make_input(),))
    assert "'auto'" in program.graph_module.code
    with fresh_cache():
        for has_cpp_library in (False, True):
            results, _ = compile_and_step(program.module(), has_cpp_library)
            assert_all_close(results, run_training_step(baseline, make_input()))
