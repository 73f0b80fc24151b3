"""The CPU backend at run time: selection, library loading, allocation failures, threads and FPU state."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
from contract import use_torch_threads

from xdeepfm_kernels import CIN, backend_for, cin_layer, reference, use_backend
from xdeepfm_kernels.backends.cpu import arguments, native
from xdeepfm_kernels.bench.workloads import WORKLOADS


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def run_training_step(cin, x0):
    x0 = x0.detach().requires_grad_()
    out = cin(x0)
    return out, *torch.autograd.grad(out.square().sum(), [x0, *cin.parameters()])


def test_backend_for_selects_cpu_backend_for_supported_dtypes():
    assert backend_for(torch.zeros(1)) == "cpu"
    assert backend_for(torch.zeros(1, dtype=torch.bfloat16)) == "cpu"
    assert backend_for(torch.zeros(1, dtype=torch.float64)) == "portable"
    with use_backend("portable"):
        assert backend_for(torch.zeros(1)) == "portable"


def test_use_backend_raises_instead_of_falling_back():
    x = torch.zeros(1, 2, 2, dtype=torch.float64)
    with use_backend("cpu"), pytest.raises(RuntimeError, match="does not compute in float64"):
        cin_layer(x, x, x)
    with pytest.raises(ValueError, match="unknown backend 'fast'"), use_backend("fast"):
        pass


def test_import_loads_no_third_party_module_except_torch():
    code = "import sys, torch; before = set(sys.modules); import xdeepfm_kernels\n"
    code += "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    assert set(run_python(code).stdout.split()) - {"torch"} == {"xdeepfm_kernels"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("_LIBRARY_NAME = 'absent.so'", "was not built", id="missing"),
        pytest.param("ABI_VERSION = 0", "expected 0", id="abi_version"),
        pytest.param("STRUCT_FIELDS['Batch'] += ('extra',)", "struct Batch has 80 bytes", id="struct_size"),
    ],
)
def test_library_load_failure_warns_once_and_uses_portable_backend(fault, cause):
    result = run_python(f"""
import warnings, torch, xdeepfm_kernels as xk
warnings.simplefilter("always")
xk.backends.cpu.native.{fault}
for dtype in (torch.float32, torch.bfloat16):
    x = torch.ones(2, 3, 3, dtype=dtype)
    print(xk.backend_for(x), xk.cin_layer(x, x, x).sum().item(), *xk.available_backends())
""")
    assert result.stdout == "portable 108.0 portable\n" * 2
    assert result.stderr.count("reinstall xdeepfm-kernels") == 1
    assert cause in result.stderr


@pytest.mark.parametrize("name", native.STRUCT_FIELDS)
def test_abi_check_rejects_struct_size_mismatch(name):
    library = ctypes.CDLL(str(native.find_library_path()))
    fields = native.STRUCT_FIELDS[name]
    message = f"struct {name} has {8 * len(fields)} bytes in libcin.so; expected {8 * len(fields) - 8}"
    with mock.patch.dict(native.STRUCT_FIELDS, {name: fields[:-1]}), pytest.raises(OSError, match=message):
        native._check_abi(library)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("fields", [1 << 23, 3], ids=["worker_thread", "calling_thread"])
def test_allocation_failure_raises_memory_error(fields):
    result = run_python(f"""
import psutil, resource, torch
from xdeepfm_kernels import cin_layer
torch.set_default_dtype(torch.bfloat16)
x, x0 = torch.ones(2, 2, 1), torch.ones(2, {fields}, 1)
weight = torch.ones(1, 2, {fields}) if {fields} > 3 else torch.ones(1 << 24, 2, 3)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20),) * 2)
try:
    cin_layer(x, x0, weight)
except MemoryError as error:
    print(error)
print(cin_layer(x, x, torch.ones(1, 2, 2)).sum().item())
""")
    assert result.stdout.startswith("out of memory: the CIN's CPU kernels could not allocate")
    assert result.stdout.endswith("8.0\n")


def test_kernels_support_offsets_beyond_32_bits():
    B, m, D = (1 << 21) + 1, 1024, 1
    # numpy.zeros commits no physical memory until a page is written.
    x0 = torch.from_numpy(numpy.zeros((B, m, D), numpy.int16)).view(torch.bfloat16)
    x0[-1] = 1
    weight = x0.new_ones(1, 1, m).requires_grad_()
    out = cin_layer(x0.new_ones(B, 1, D), x0, weight)
    assert out.nonzero().tolist() == [[B - 1, 0, 0]]
    assert torch.equal(torch.autograd.grad(out.sum(), weight)[0], weight)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_kernels_are_bitwise_deterministic_across_calling_threads(activation):
    cin, x0 = CIN(13, (70, 34), bias=True, activation=activation, split_half=True), torch.randn(900, 13, 9)
    with (
        use_torch_threads(3),
        ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=(3,)) as pool,
    ):
        expected = run_training_step(cin, x0)
        for actual in pool.map(lambda _: run_training_step(cin, x0), range(9)):
            assert all(map(torch.equal, expected, actual))


def test_denormal_mode_is_restored_after_call():
    run_training_step(CIN(13, (32, 32), activation="relu"), torch.randn(900, 13, 9))
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).count_nonzero() == 1 << 20


def test_kernels_flush_denormals():
    x = torch.full((2, 3, 8), 1e-20)
    assert reference.cin_layer(x, x, torch.ones(1, 3, 3)).all()
    assert not cin_layer(x, x, torch.ones(1, 3, 3)).any()


@pytest.mark.parametrize("name", WORKLOADS)
def test_scheduler_uses_32_threads_at_batch_size_256(name):
    """The forward pass and each step's two backward passes each request all 32 threads."""
    workload, worker_counts = WORKLOADS[name], []
    cin, x0 = workload.build_cin(), torch.randn(256, workload.fields, workload.dim, requires_grad=True)

    @ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)
    def record_worker_count(begin, end, *_):  # runs nothing, so the calling thread does the work
        worker_counts.append(end - begin)
        return 0

    threads = ctypes.cast(record_worker_count, ctypes.c_void_p).value, 32
    with mock.patch.object(arguments, "get_threads", return_value=threads):
        features = cin(x0)
        assert worker_counts[-1] == 32
        worker_counts.clear()
        features.backward(torch.randn_like(features))
    assert worker_counts.count(32) >= 2 * len(workload.layers)


def test_missing_thread_pool_warns_and_runs_single_threaded():
    result = run_python("""
import torch, xdeepfm_kernels as xk
xk.internals.CPU_LIBRARY = "absent.so"
x = torch.ones(2000, 30, 8)
print(xk.backend_for(x), xk.cin_layer(x, x, torch.ones(9, 30, 30)).unique().item())
""")
    assert result.stdout == "cpu 900.0\n"
    assert "runs on one thread, since it cannot find PyTorch's thread pool" in result.stderr


def run_forward_in_worker(_):
    return CIN(13, (32, 32), activation="relu")(torch.randn(300, 13, 9)).shape


def test_kernels_run_in_forked_data_loader_worker():
    run_forward_in_worker(None)  # starts the parent's thread pool before the fork
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=run_forward_in_worker, timeout=120)
    assert list(loader) == [(300, 64)]
