"""Runs that have only drift, decisions, rejections and an app's own metrics."""

import subprocess
import sys

import pandas as pd
import pytest

from tests.report.by_hand import deployment
from unbitrium_flwr.cli import main

ROUNDS = [
    {"relative-drift-mean": 0.6, "drift-clients": 9, "drift-rejected": 1, "=auc": 0.7},
    {"drift-clients": 1, "control-discarded": 1, "control-lr-scale": 0.5, "bands": [1, 2]},
    {"relative-drift-mean": 0.05, "drift-clients": 8, "drift-rejected": 2, "=auc": 0.91},
]
SIMULATION = ("torch", "ray", "sklearn", "flwr_datasets", "datasets", "torchvision")


def test_a_running_deployment_is_drawn_without_the_simulation_extra(tmp_path):
    with next(deployment(tmp_path, ROUNDS).glob("runs/*/rounds.jsonl")).open("a") as file:
        file.write('{"round": 4, "relative-dr')
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({SIMULATION!r}))\n"
        f"from unbitrium_flwr.cli import main; main(['report', {str(tmp_path)!r}])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    said = " ".join(done.stdout.split())
    assert "has stored 3 rounds so far. Mean relative drift was 0.05 (Low) in round 3" in said
    page = (tmp_path / "report.html").read_text()
    assert 'data-title="Rejected replies">3<' in page and ">0.91<" in page
    drawn = {path.stem for path in tmp_path.glob("figures/*.svg")}
    assert drawn == {"drift-1", "controller-1", "replies-1", "metric-1-1"}
    assert pd.read_csv(tmp_path / "rounds.csv")["'=auc"].dropna().tolist() == [0.7, 0.91]


def test_folders_are_compared_in_a_folder_of_their_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    deployment(tmp_path / "a/live", [{"drift-mean": 2.0}])
    deployment(tmp_path / "b/live", [])
    for _ in range(2):
        assert main(["report", "a/live", "b/live"]) == 0
    assert "b/live has no round to show" in capsys.readouterr().out
    assert pd.read_csv("comparison/rounds.csv")["arm"].tolist() == ["a/live"]


@pytest.mark.parametrize("target", ["mine", "b"])
def test_a_comparison_overwrites_nothing_else(tmp_path, monkeypatch, capsys, target):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        deployment(tmp_path / name, ROUNDS)
    (tmp_path / target).mkdir(exist_ok=True)
    (tmp_path / target / "report.html").write_text("mine")
    assert main(["report", "a", "b", "--out", target]) == 1
    assert "holds other files" in capsys.readouterr().err
    assert (tmp_path / target / "report.html").read_text() == "mine"
