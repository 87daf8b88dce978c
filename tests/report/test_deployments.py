"""Runs that have only drift, decisions, rejections and an app's own metrics."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.report.by_hand import deployment, said
from tests.strategies.loops import FIT, MESSAGE, descents, make, run
from tests.strategies.test_secure_aggregation import STOCK, model, moved, secure
from unbitrium_flwr import DriftController
from unbitrium_flwr.cli import main
from unbitrium_flwr.metrics import BAND_EDGES
from unbitrium_flwr.report import write_report
from unbitrium_flwr.report.deployment import latest_rows
from unbitrium_flwr.report.figures import panels
from unbitrium_flwr.report.runs import read_results

ROUNDS = [
    {"relative-drift-mean": 0.6, "drift-clients": 9, "drift-rejected": 1, "=auc": 0.7},
    {"drift-clients": 1, "control-discarded": 1, "control-lr-scale": 0.5, "bands": [1, 2]},
    {"relative-drift-mean": 0.05, "drift-clients": 8, "drift-rejected": 2, "=auc": 0.91},
]
START = [np.full(6, 3.0)]
SIMULATION = ("torch", "ray", "sklearn", "flwr_datasets", "datasets", "torchvision")


def test_a_running_deployment_is_drawn_without_the_simulation_extra(tmp_path):
    with next(deployment(tmp_path, ROUNDS).glob("runs/*/rounds.jsonl")).open("a") as file:
        file.write('{"round": 4, "relative-dr')
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({SIMULATION!r}))\n"
        f"from unbitrium_flwr.cli import main; main(['report', {str(tmp_path)!r}])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    printed = " ".join(done.stdout.split())
    assert "has stored 3 rounds. Mean relative drift was 0.05 (Low) in round 3" in printed
    assert (
        "Replies rejected: 3 of 21, in rounds 1 and 3. The controller discarded round 2." in printed
    )
    assert "Rejected replies 3 Discarded rounds 1" in printed and "=auc 0.91" in printed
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


def test_each_round_of_a_real_loop_can_be_read_as_it_ends(tmp_path):
    told = []

    def look(number, metrics):
        told.append((number, metrics["relative-drift-mean"], said(tmp_path)[0]))

    edges = (1e-4, 1e-3, 2e-3, 3e-3)  # By the usual ones, the drift is Moderate at most.
    strategy = MESSAGE.wrap(make(MESSAGE, START), out=tmp_path, on_round=look, band_edges=edges)
    run(MESSAGE, strategy, START, descents(), 3)
    assert "has stored 2 rounds of 3." in told[1][2] and "ended after 3 rounds." in told[2][2]
    for number, drift, finding in told:
        assert f"was {drift:.3g} (Severe) in round {number}." in finding
    write_report(tmp_path, quiet=True)
    assert "<td>from 0.003</td><td>Severe</td>" in (tmp_path / "report.html").read_text()


def test_a_dry_run_is_not_told_as_if_it_had_acted(tmp_path):
    def strategy(name, **options):
        inner = make(FIT, START)
        return FIT.wrap(inner, out=tmp_path / name, controller=DriftController(), **options)

    for name, dry in (("dry", True), ("real", False)):
        run(FIT, strategy(name, dry_run=dry), START, descents(lr=4.0, steps=20), 3)
    dry, real = (said(tmp_path / name)[0] for name in ("dry", "real"))
    assert "would have discarded round" in dry and "The controller discarded" not in dry
    assert "The controller discarded round" in real and "dry run" not in real
    arms = read_results([tmp_path / "dry"]).arms
    assert panels.decisions(arms, {"FedAvg": "k"}) is None
    assert panels.decisions(arms, {"FedAvg": "k"}, dry=True).axes[0].lines[0].get_ydata()[-1] < 1


def test_secure_aggregation_shows_the_bands_or_else_the_aggregates_step(tmp_path):
    start = model()
    _, (told,), _ = secure(start, moved(start, 0.1), out=tmp_path / "mod")
    (arm,) = read_results([tmp_path / "mod"]).arms
    tops = [
        area.get_paths()[0].vertices[:, 1].max() for area in panels.bands(arm).axes[0].collections
    ]
    assert tops == [0, told["drift-band/low"], 6, 6, 6] and 0 < tops[1] < 6
    _, (told,), _ = secure(start, moved(start, 0.1), STOCK, out=tmp_path / "stock")
    step = told["relative-aggregate-step"]
    assert (
        f"not measured. In round 1 their aggregate moved by {step:.3g}"
        in said(tmp_path / "stock")[0]
    )


def test_noised_drift_is_called_noised_beside_the_privacy_spent(tmp_path):
    private = MESSAGE.flower.DifferentialPrivacyServerSideFixedClipping
    told = []
    options = {"drift_noise": 1.0, "on_round": lambda _, metrics: told.append(metrics)}
    strategy = MESSAGE.wrap(private(make(MESSAGE, START), 1.0, 1.0, 5), out=tmp_path, **options)
    run(MESSAGE, strategy, START, descents(), 2)
    finding = said(tmp_path)[0]
    assert "drift, with its noise for privacy, was" in finding
    assert f"epsilon {told[-1]['privacy-epsilon']:.3g} at delta 1e-05" in finding


def test_a_round_that_blew_up_is_marked_and_flattens_nothing(tmp_path):
    rows = [
        {"relative-drift-mean": 1e9, "loss": 1e18, "control-discarded": 1},
        {"control-discarded": 1},
        {"relative-drift-mean": 0.2, "loss": 0.5, "control-discarded": 0},
    ]
    arms, colours = read_results([deployment(tmp_path, rows)]).arms, {"FedAvg": "k"}
    (drift,) = panels.drift(arms, colours, BAND_EDGES).axes
    assert drift.collections[0].get_offsets().tolist() == [[1, 100], [2, 100]]
    assert panels.metric(arms, colours, "loss").axes[0].get_yscale() == "log"


def test_a_metric_that_has_stopped_coming_says_when(tmp_path):
    rows = latest_rows(read_results([deployment(tmp_path, [{"loss": 0.25, "n": 1}, {"n": 2}])]))
    assert [list(row.values()) for row in rows] == [
        ["Rounds", "2"],
        ["n", "2"],
        ["loss", "0.25 (round 1)"],
    ]
