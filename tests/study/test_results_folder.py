import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.in_process import results, run_study_here, serve
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study import load_rounds, run_study, write_report

STUDY = {"seeds": [0], "num-server-rounds": 2, "model": "logistic", "arms": [{}]}
OWN_DATA = """
import numpy as np
def load(data_dir):
    inputs = np.random.default_rng({seed}).normal(size=(300, 2))
    labels = (inputs[:, 0] > 0).astype(int)
    return (inputs[:200], labels[:200]), (inputs[200:], labels[200:])
"""


def snapshot(folder):
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_adding_seeds_and_arms_runs_only_what_is_new(tmp_path):
    run_study_here(STUDY, tmp_path / "grown")
    before = snapshot(tmp_path / "grown" / "runs")
    more = STUDY | {"seeds": [1, 0], "arms": [{"strategy": "scaffold"}, {}]}
    run_study_here(more, tmp_path / "grown")
    assert before.items() < snapshot(tmp_path / "grown" / "runs").items()
    for run in run_study_here(more, tmp_path / "at-once").runs:
        assert results(run.store(tmp_path / "grown")) == results(run.store(tmp_path / "at-once"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "lr was 0.1, now 0.5"),
        ({"num-server-rounds": 1}, "num-server-rounds was 2, now 1"),
        ({"arms": [{"name": "FedAvg", "strategy": "fednova"}]}, "strategy was 'fedavg'"),
    ],
)
def test_any_other_change_is_refused_and_touches_nothing(tmp_path, change, message):
    run_study_here(STUDY, tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        run_study(STUDY | change, tmp_path)
    assert snapshot(tmp_path) == before


def test_changed_data_are_refused(tmp_path):
    config = STUDY | {"dataset": "changing_data:load", "code-dir": str(tmp_path)}
    (tmp_path / "changing_data.py").write_text(OWN_DATA.format(seed="len(data_dir or '')"))
    run_study_here(config, tmp_path / "out")
    with pytest.raises(ValueError, match="the data changed"):
        run_study(config, tmp_path / "out", data_dir=tmp_path)


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        run_study(STUDY, tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_finished_study_returns_its_rounds_without_starting_flower(tmp_path):
    run_study_here(STUDY, tmp_path)
    assert run_study(STUDY, tmp_path, quiet=True)["round"].tolist() == [0, 1, 2]
    assert not (tmp_path / "flower.log").exists()


def test_a_later_format_is_refused(tmp_path):
    run_study_here(STUDY, tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="version 99; upgrade"):
        load_rounds(tmp_path)


def test_results_of_format_1_open_and_resume(tmp_path):
    """The folder holds one finished run, and two that were cut off. Never regenerate it."""
    stored = Path(__file__).parent / "format-1"
    out = shutil.copytree(stored / "folder", tmp_path / "out")
    assert write_report(out, quiet=True).groupby("arm")["round"].max().to_dict() == {
        "Controller": 2,
        "FedAvg": 4,
        "SCAFFOLD": 2,
    }
    serve({"study": str(out)})
    assert all(run.store(out).is_finished() for run in Manifest.read(out).runs)
    unbroken = pd.read_csv(stored / "unbroken-rounds.csv")
    resumed = load_rounds(out)[unbroken.columns]
    # Another processor may round differently.
    pd.testing.assert_frame_equal(resumed, unbroken, check_dtype=False, rtol=1e-3)
