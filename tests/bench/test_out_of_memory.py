"""Every command reports an out-of-memory error from any source in one line."""

import errno
import os

import numpy as np
import pyarrow as pa
import pytest
import torch

from xdeepfm_kernels import CIN, XDeepFM
from xdeepfm_kernels.cli import main
from xdeepfm_kernels.errors import is_out_of_memory


def make_raiser(error):
    def raise_error():
        raise error

    return raise_error


SOURCES = {
    "python": lambda: bytearray(1 << 60),
    "numpy": lambda: np.empty(1 << 60, np.uint8),
    "pytorch": lambda: torch.empty(1 << 60, dtype=torch.uint8, device="cpu"),
    "pytorch, past 64 bits": lambda: torch.empty(1 << 40, 1 << 40),
    "arrow": lambda: pa.allocate_buffer(1 << 60),
    "a new process": make_raiser(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))),
    "cuda's allocator": make_raiser(
        torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2.00 GiB")
    ),
    "cuda's driver": make_raiser(torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider")),
    "cublas": make_raiser(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")),
}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """Each command's arguments, and something that it calls."""
    directory = tmp_path_factory.mktemp("clicks")
    table, model = directory / "clicks.csv", directory / "model"
    table.write_text("label,user,item\n" + "".join(f"{k % 2},u{k % 7},i{k % 5}\n" for k in range(200)))
    assert main(["train", str(table), "--out", str(model), "--epochs", "1"]) == 0
    return {
        "check": (["check"], CIN, "forward"),
        "bench": (["bench", "--batch", "2", "--fields", "2"], torch, "get_num_threads"),
        "memory": (["memory", "--fields", "2"], torch, "get_num_threads"),
        "train": (["train", table, "--out", directory / "other"], XDeepFM, "__init__"),
        "compare": (["compare", table], XDeepFM, "__init__"),
        "predict": (["predict", model, table], XDeepFM, "__init__"),
    }


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("command", ["check", "bench", "memory", "train", "compare", "predict"])
def test_cli_reports_out_of_memory_in_one_line(commands, command, source, monkeypatch, capsys):
    arguments, owner, name = commands[command]
    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_, **__: SOURCES[source]())
        assert main(list(map(str, arguments))) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("note:")]
    assert line.startswith("error: out of memory; try smaller sizes")


@pytest.mark.parametrize(
    "error",
    [
        ValueError("no column is named 'out of memory'"),
        FileNotFoundError(errno.ENOENT, "No such file", "out of memory.csv"),
        pa.ArrowInvalid("Could not convert string 'out of memory'"),
        RuntimeError("size mismatch"),
    ],
)
def test_is_out_of_memory_rejects_other_errors(error):
    assert not is_out_of_memory(error)
