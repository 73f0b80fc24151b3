"""Runs the examples in docs/serving.md in order, and tests its advice on forking."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from xdeepfm_kernels.cli import main

SERVING_DOC = (Path(__file__).parents[1] / "docs" / "serving.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
def test_serving_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    items = [rng.randrange(10) for _ in range(2000)]
    rows = [
        f"{int(rng.random() < 0.1 + 0.7 * (item == 7))},u{rng.randrange(9)},i{item},{rng.uniform(1, 20):.2f}"
        for item in items
    ]
    Path("clicks.csv").write_text("\n".join(["click,user,item,price", *rows]))
    assert main(["train", "clicks.csv", "--out", "model"]) == 0
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", SERVING_DOC, flags=re.DOTALL):
        exec(example, namespace)
    assert namespace["best"] == "i7"
    assert {"session", "compiled"} <= set(namespace)


@pytest.mark.skipif(sys.platform != "linux", reason="needs os.fork")
def test_single_threaded_child_runs_after_fork_from_multithreaded_parent():
    code = """
import os, torch
from xdeepfm_kernels import CIN, freeze
torch.set_num_threads(2)
frozen, x0 = freeze(CIN(20)), torch.randn(500, 20, 16)
expected = frozen(x0)
if not os.fork():
    torch.set_num_threads(1)
    os._exit(int(not torch.allclose(frozen(x0), expected, atol=1e-4)))
raise SystemExit(os.wait()[1])
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
