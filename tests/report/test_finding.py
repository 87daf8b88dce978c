"""The report says only what was measured."""

import json

import pytest

from tests.report.by_hand import said, study
from unbitrium_flwr.report import load_rounds
from unbitrium_flwr.results.manifest import Manifest

DEAD = [0.095, 0.095, 0.095]


def ending_at(*finals):
    return [[0.1, 0.5, final] for final in finals]


def test_a_large_gap_that_is_not_settled_is_the_headline(tmp_path):
    curves = {"Old": ending_at(0.70, 0.80, 0.912), "New": ending_at(0.975, 0.975, 0.975)}
    finding, lines = said(study(tmp_path, curves))
    assert finding.startswith(
        "New is ahead of Old by 17.1 points (97.5% against 80.4%), but that is not settled"
    )
    assert f"about {lines['New']['seeds-to-settle']} seeds would settle" in finding
    assert "No difference" not in finding


def test_dead_runs_are_flagged_and_one_target_serves_the_whole_sweep(tmp_path):
    curves = {
        ("Old", 0.1): [[0.1, 0.5, 0.9]],
        ("New", 0.1): [[0.1, 0.88, 0.9]],
        ("Old", 10): [DEAD],
        ("New", 10): [[0.1, 0.5, 0.6]],
    }
    finding, lines = said(study(tmp_path, curves))
    assert {line["target-accuracy"] for line in lines.values()} == {0.86}  # 0.1 + 0.95 * 0.8
    assert [line["rounds-to-target"] for line in lines.values()] == [2, 1, None, None]
    assert [line["learned-nothing"] for line in lines.values()] == [0, 0, 1, 0]
    assert "Nothing was learned by Old (lr = 10) in 1 of 1 seed" in finding


def test_a_dead_baseline_sets_no_target_and_a_dead_run_reaches_none(tmp_path):
    curves = {"Old": [DEAD], "New": [[0.1, 0.3, 0.5]]}
    _, lines = said(study(tmp_path / "default", curves))
    assert (lines["Old"]["target-accuracy"], lines["Old"]["rounds-to-target"]) == (0.48, None)
    _, lines = said(study(tmp_path / "low", curves, target_accuracy=0.05))
    assert lines["Old"]["rounds-to-target"] is None


def test_guessing_the_commonest_class_is_not_learning(tmp_path):
    curves = {"Guess": [[0.3, 0.88, 0.883]], "Learn": [[0.3, 0.88, 0.92]]}
    _, lines = said(study(tmp_path, curves, inputs={"constant-score": 0.88}))
    assert [line["learned-nothing"] for line in lines.values()] == [1, 0]


def test_the_last_rounds_are_averaged_and_a_stopped_run_keeps_its_last_model(tmp_path):
    curves = {"Whole": [[0.1, 0.2, 0.5, 0.9, 0.7]], "Stopped": [[0.1, 0.2, 0.3, 0.6]]}
    _, lines = said(study(tmp_path, curves, rounds=4, last_rounds=3))
    assert lines["Whole"]["final-accuracy"] == pytest.approx(0.7)
    assert lines["Stopped"]["final-accuracy"] == pytest.approx(0.5)


def test_a_lower_error_is_better(tmp_path):
    curves = {
        "Old": [[900, 500, final] for final in (400, 410, 420)],
        "New": [[900, 300, final] for final in (200, 211, 219)],
    }
    regression = {"score": "rmse", "higher-is-better": False, "constant-score": 800}
    finding, lines = said(study(tmp_path, curves, inputs=regression))
    assert finding.startswith("One arm beat Old: New by 200 in RMSE (210 against 410).")
    assert (lines["New"]["target-rmse"], lines["New"]["rounds-to-target"]) == (430, 1)
    assert lines["New"]["best-rmse"] == pytest.approx(210)


def test_a_cut_off_run_is_named_and_does_not_change_the_finding(tmp_path):
    curves = {"Old": ending_at(0.5, 0.51, 0.5, 0.51), "New": ending_at(0.94, 0.95, 0.94, 0.95)}
    store = Manifest.read(study(tmp_path, curves)).runs[-1].store(tmp_path)
    store.rounds_file.write_bytes(store.rounds_file.read_bytes()[:45])
    finding, lines = said(tmp_path)
    assert finding.startswith("Damaged, and left out: New, seed 3 (rounds.jsonl is cut short")
    assert "New by 44.0 points" in finding and lines["New"]["seeds"] == 3
    with pytest.raises(ValueError, match="cut short"):
        load_rounds(tmp_path)


def test_a_lost_model_is_named_and_its_scores_stand(tmp_path):
    study(tmp_path, {"Only": ending_at(0.8)})
    next(tmp_path.glob("runs/*/model.safetensors")).unlink()
    finding, _ = said(tmp_path)
    assert "reached 80.0% accuracy" in finding and "model.safetensors is missing" in finding


def test_mixed_hardware_is_mentioned(tmp_path):
    launches = [{"hardware": {"device": name}, "versions": {}} for name in ("cpu", "NVIDIA H100")]
    finding, _ = said(study(tmp_path, {"Only": ending_at(0.8)}, launches=launches))
    assert "several devices" in finding and "NVIDIA H100" in finding


def test_studies_in_two_folders_are_paired_by_seed(tmp_path):
    before = study(tmp_path / "before", {"FedAvg": ending_at(0.5, 0.6, 0.7)})
    after = study(tmp_path / "after", {"FedAvg": ending_at(0.6, 0.701, 0.799)})
    assert said(before, after)[0].startswith("One arm beat before: after by 10.0 points")


def test_a_manifest_cannot_point_outside_its_folder(tmp_path):
    path = study(tmp_path, {"Only": ending_at(0.8)}) / "manifest.json"
    content = json.loads(path.read_text())
    content["runs"][0]["folder"] = "../.."
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="not the name of a run's folder"):
        said(tmp_path)


def test_a_longer_run_or_other_data_do_not_pass_for_a_fair_comparison(tmp_path):
    short = study(tmp_path / "short", {"FedAvg": [[0.1, 0.5]]})
    other = {"fingerprints": {"data": "easier", "partition": "p"}}
    long = study(tmp_path / "long", {"FedAvg": ending_at(0.9)}, inputs=other)
    assert (
        "Not all arms ran as short did: long had 2 rounds against 1 and long had other data."
        in said(short, long)[0]
    )


def test_rounding_never_puts_the_target_beyond_the_baseline(tmp_path):
    regression = {"score": "rmse", "higher-is-better": False, "constant-score": 1020}
    _, lines = said(study(tmp_path, {"Old": [[1100, 1003]]}, inputs=regression))
    assert lines["Old"]["target-rmse"] == pytest.approx(1020 - 0.95 * 17)
    assert lines["Old"]["rounds-to-target"] == 1


def test_an_arm_that_cannot_be_compared_is_named(tmp_path):
    right = study(tmp_path / "right", {"FedAvg": [[0.1, 0.5]]})
    regression = {"score": "rmse", "higher-is-better": False}
    error = study(tmp_path / "error", {"FedAvg": [[9, 5]]}, inputs=regression)
    finding, lines = said(right, error)
    assert "Not compared with right, for lack of a shared seed or score: error." in finding
    assert lines["error"]["difference"] is None
