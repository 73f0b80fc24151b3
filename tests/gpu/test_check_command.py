"""`xdeepfm-kernels check` passes on this machine, and fails when a backend is wrong."""

import itertools

import pytest
import torch

from xdeepfm_kernels import CIN, available_backends, backend_for
from xdeepfm_kernels.accuracy import Precision
from xdeepfm_kernels.bench import check
from xdeepfm_kernels.cli import check as check_command
from xdeepfm_kernels.cli import main


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_passes_and_reports_versions_and_backends(capsys, device, monkeypatch):
    monkeypatch.setitem(check._LARGE_ROWS, "cpu", 1024)
    status = main(["check", "--repeats", "1"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert f"torch {torch.__version__}" in output
    passed = {tuple(line.split()[:2]) for line in output.splitlines() if " ok, " in line}
    assert passed >= set(itertools.product(available_backends(device), ["float32", "bfloat16", "float16"]))


def _flip_last_bit(gradient, call):
    gradient.view(torch.int32)[0, 0] ^= call % 3 == 0


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda gradient, _: gradient.mul_(1.0001),
            "gradient of cin.layers.0.weight has relative error 1.0e-04",
        ),
        (lambda gradient, _: gradient.index_fill(0, torch.tensor(2), torch.nan), "has relative error nan"),
        (_flip_last_bit, "different bits"),
        (lambda gradient, _: gradient.view(-7), "RuntimeError"),
    ],
    ids=["inaccurate", "nan", "nondeterministic", "raises"],
)
def test_check_exits_nonzero_on_mismatch(capsys, monkeypatch, corrupt, message):
    forward, calls = CIN.forward, itertools.count()

    def forward_with_corruption(cin, x0):
        if backend_for(x0) == "portable":
            call = next(calls)
            cin.layers[0].weight.register_hook(lambda gradient: corrupt(gradient, call))
        return forward(cin, x0)

    monkeypatch.setattr(CIN, "forward", forward_with_corruption)
    monkeypatch.setattr(check_command, "list_precisions", lambda _: [Precision()])
    monkeypatch.setattr(check_command, "list_cases", lambda _: [check.CheckCase("one layer", 4, 5, 2, (3,))])
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert message in output
    assert [line.split()[0] for line in output.splitlines() if "FAILED" in line] == ["portable"]
