"""record.py and redraw.py, which record benchmark results and turn them into the docs' tables and charts."""

import json
import shutil
from unittest import mock

import pytest
import record
import redraw

from xdeepfm_kernels.bench import tables
from xdeepfm_kernels.bench.environment import BenchmarkConfig
from xdeepfm_kernels.cli import main


@pytest.mark.parametrize("run_name", record.COMMANDS)
def test_recorded_command_has_valid_options(run_name, monkeypatch, capsys):
    monkeypatch.setattr(BenchmarkConfig, "apply", mock.Mock(side_effect=ValueError("options were parsed")))
    assert main(record.COMMANDS[run_name].split()) == 1
    assert "options were parsed" in capsys.readouterr().err


def test_redraw_writes_tables_and_charts_idempotently(tmp_path):
    extra_options = "--also=--batch 4 --rivals eager --seconds 0 --rounds 1 --no-memory"
    record.main(["training.tutorial", "--results", str(tmp_path), extra_options])
    shutil.copy(tmp_path / "training.tutorial.json", tmp_path / "inference-256.a.json")
    page = shutil.copy(redraw.DOCS_DIRECTORY / "benchmarks.md", tmp_path / "benchmarks.md")
    redraw.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
    document = json.loads((tmp_path / "training.tutorial.json").read_text())
    assert document["machine"]["peak_multiply_adds_per_second"] > 0
    results, text = document["results"][0]["candidates"], page.read_text()
    assert f"| tutorial/4 | {tables.format_time(results['ours'])} |" in text
    assert f"| {tables.format_ratio(results['ours']['speedup_over_fastest'])} (tutorial/4) |" in text
    assert list(tmp_path.glob("*.md")) == [page]
    assert (tmp_path / "images" / "speedup.png").exists()
    redraw.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
    assert page.read_text() == text
