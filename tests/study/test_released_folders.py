"""Folders that release 0.1.0 wrote open and resume. Never regenerate them."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from tests.in_process import run_study_here, serve
from tests.study.tiny import snapshot
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study import load_rounds, write_report
from unbitrium_flwr.study.merge import merge_folders

HERE = Path(__file__).parent


def assert_equal_rounds(out, expected):
    # Another processor may round differently.
    found = load_rounds(out)[expected.columns].astype(expected.dtypes)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3)


def test_results_of_format_1_open_and_resume(tmp_path):
    """The folder holds one finished run, and two that were cut off."""
    out = shutil.copytree(HERE / "format-1/folder", tmp_path / "out")
    assert write_report(out, quiet=True).groupby("arm")["round"].max().to_dict() == {
        "Controller": 2,
        "FedAvg": 4,
        "SCAFFOLD": 2,
    }
    assert "<th>proximal-mu</th>" not in (out / "report.html").read_text()
    serve({"study": str(out)})
    assert all(run.store(out).is_finished() for run in Manifest.read(out).runs)
    assert_equal_rounds(out, pd.read_csv(HERE / "format-1/unbroken-rounds.csv"))


@pytest.fixture
def released(tmp_path):
    """One finished run and one cut off, on imbalanced bytes, with defaults that have changed."""
    shutil.copytree(HERE / "released", tmp_path, dirs_exist_ok=True)
    yield tomllib.loads((tmp_path / "study.toml").read_text()) | {"code-dir": str(tmp_path)}
    sys.modules.pop("released_parts", None)


def test_the_unchanged_config_resumes_and_then_survives_a_comment(tmp_path, released):
    out, longer = tmp_path / "folder", pd.read_csv(tmp_path / "longer-rounds.csv")
    (finished,) = out.glob("runs/fedavg*/rounds.jsonl")
    before = finished.read_bytes()
    run_study_here(released, out)
    assert finished.read_bytes() == before
    assert_equal_rounds(out, longer.query("seed == 0 and round <= 3").reset_index(drop=True))

    with (tmp_path / "released_parts.py").open("a") as file:
        file.write("# A comment.\n")
    before = snapshot(out / "runs")
    run_study_here(released, out)
    assert snapshot(out / "runs") == before


def test_new_seeds_and_more_rounds_get_the_released_defaults(tmp_path, released):
    out = tmp_path / "folder"
    (model,) = out.glob("runs/fedavg*/model.safetensors")
    before = model.read_bytes()
    manifest = run_study_here(released | {"seeds": [0, 1], "num-server-rounds": 4}, out)
    assert_equal_rounds(out, pd.read_csv(tmp_path / "longer-rounds.csv"))
    # The finished run had no state to go on from. It was made again, beside the old one.
    assert [run.label for run in manifest.shelved] == ["FedAvg, seed 0"]
    assert model.read_bytes() == before


def test_an_edit_or_a_named_setting_is_still_a_change(tmp_path, released):
    out = tmp_path / "folder"
    with pytest.raises(ValueError, match="use-all-rows was False, now 'auto'"):
        run_study_here(released | {"use-all-rows": "auto"}, out)
    module = tmp_path / "released_parts.py"
    module.write_text(module.read_text().replace("num_classes)\n", "num_classes, False)\n"))
    with pytest.raises(ValueError, match="model's file changed"):
        run_study_here(released, out)
    assert json.loads((out / "manifest.json").read_text())["version"] == 1


def test_code_of_format_1_is_merged_only_once_it_can_be_compared(tmp_path, released):
    old, new = tmp_path / "folder", shutil.copytree(tmp_path / "folder", tmp_path / "new")
    run_study_here(released, new)
    with pytest.raises(ValueError, match="folder is from an earlier release, so its released_"):
        merge_folders([new, old], tmp_path / "merged")
    run_study_here(released, old)
    assert merge_folders([new, old], tmp_path / "merged") == []
    assert load_rounds(tmp_path / "merged").equals(load_rounds(new))
