import pandas as pd
import pytest

from tests.in_process import run_study_here
from tests.report.by_hand import said
from tests.study.tiny import TINY, snapshot
from unbitrium_flwr.report import load_rounds
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.tuning import choose, count_runs
from unbitrium_flwr.study.config import read_study

TUNED = TINY | {"validation": 0.3, "seeds": [0, 1], "tune": {"lr": [1e-4, 0.1, 3]}}


def grids(config):
    found = {}
    for run in read_study(TUNED | {"seeds": [0]} | config, None).runs:
        found.setdefault(run.arm, []).append(run.tuned)
    return found


def test_each_arm_is_tuned_on_what_has_an_effect_on_it():
    arms = [
        {},
        {"strategy": "fedprox", "lr": 0.5},
        {"strategy": "feddyn", "lr": [7], "options": {"alpha": [0.1, 1]}},
        {"strategy": "fedavgm", "tune": {"lr": [8]}},
    ]
    tune = {"lr": [1, 2], "proximal-mu": [0.01, 1], "options": {"server_momentum": [0.5, 0.9]}}
    assert grids({"arms": arms, "tune": tune, "references": ["iid"]}) == {
        "FedAvg": [{"lr": 1}, {"lr": 2}],
        "FedProx lr=0.5": [{"proximal-mu": 0.01}, {"proximal-mu": 1}],
        "FedDyn": [{"lr": 7, "alpha": 0.1}, {"lr": 7, "alpha": 1}],
        "FedAvgM": [{"lr": 8, "server_momentum": 0.5}, {"lr": 8, "server_momentum": 0.9}],
        "IID": [{"lr": 1}, {"lr": 2}],
    }


def test_without_tune_a_list_in_options_makes_arms():
    arms = [{"strategy": "feddyn", "options": {"alpha": [0.1, 1]}}]
    runs = read_study({"arms": arms}, None).runs
    assert {run.arm: run.settings["options"] for run in runs} == {
        "FedDyn alpha=0.1": {"alpha": 0.1},
        "FedDyn alpha=1": {"alpha": 1},
    }


def test_a_reference_is_never_the_baseline():
    arms = [{"name": "Pooled", "reference": "centralized"}, {"strategy": "scaffold"}]
    manifest = read_study({"arms": arms, "references": ["iid"]}, None)
    assert manifest.baseline == "SCAFFOLD"
    assert manifest.runs[-1].settings["strategy"] == "fedavg"


@pytest.mark.parametrize(
    ("score", "validation", "best", "edge"),
    [
        ("accuracy", [0.5, 0.9, 0.7], 0.1, []),
        ("accuracy", [0.5, 0.7, 0.9], 1, ["mu"]),
        ("accuracy", [0.9, 0.9, 0.7], 0, []),  # No grid reaches below 0.
        ("rmse", [None, 5, 9], 0.1, []),
    ],
)
def test_the_validation_score_alone_decides(tmp_path, score, validation, best, edge):
    runs = [PlannedRun("A", {"num-server-rounds": 1}, tuned={"mu": mu}) for mu in (0, 0.1, 1)]
    for run, value in zip(runs, validation, strict=True):
        store = run.store(tmp_path)
        store.begin({"score": score, "higher-is-better": score == "accuracy"})
        store.commit(
            {"round": 1, **({score: -value, f"validation-{score}": value} if value else {})}
        )
        store.outcome_file.write_text('{"status": "finished", "rounds": 1}')
    (choice,) = choose(Manifest("", "A", runs, tuning_seeds=[0]), tmp_path)
    assert (choice.best.values, choice.keys_at_edge()) == ({"mu": best}, edge)


def test_each_sweep_point_is_tuned_apart_and_only_winners_get_the_other_seeds(tmp_path):
    config = TUNED | {"sweep": {"weight-decay": [0.0, 1.0]}}
    manifest = run_study_here(config, tmp_path)
    last = load_rounds(tmp_path).query("round == 2")
    trials = last.query("seed == 0").set_index("lr").groupby("weight-decay")
    best = trials["validation-accuracy"].idxmax().to_dict()
    assert len(set(best.values())) == 2, "the case is unsound"
    assert last.query("seed == 1").set_index("weight-decay")["lr"].to_dict() == best
    assert len(list(tmp_path.glob("runs/*"))) == count_runs(manifest)[0] == 2 * (3 + 1)

    lines = pd.DataFrame(said(tmp_path)[1].values()).set_index("weight-decay")
    assert lines["lr"].to_dict() == best and set(lines["tuning-seeds"]) == {1}
    means = last.query("chosen").groupby("weight-decay")["accuracy"].mean()
    assert lines["final-accuracy"].to_dict() == pytest.approx(means.to_dict())


def test_widening_a_grid_runs_only_the_new_values_and_ends_as_if_it_had_been_wide(tmp_path):
    run_study_here(TUNED | {"tune": {"lr": [1e-4, 0.1]}}, tmp_path / "grown")
    assert "edge of its grid for FedAvg (lr=0.1)" in said(tmp_path / "grown")[0]
    before = snapshot(tmp_path / "grown/runs")
    for name in ("grown", "wide"):
        run_study_here(TUNED, tmp_path / name)
    assert before.items() < snapshot(tmp_path / "grown/runs").items()
    assert load_rounds(tmp_path / "grown").equals(load_rounds(tmp_path / "wide"))
