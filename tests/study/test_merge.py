import shutil

import pytest

from tests.in_process import run_study_here
from tests.study.tiny import TINY, all_results, snapshot
from unbitrium_flwr.cli import main
from unbitrium_flwr.results.files import read_json, write_json
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.results.tuning import due_runs
from unbitrium_flwr.study.merge import merge_folders

STUDY = TINY | {"arms": [{}, {"strategy": "scaffold"}]}


def on_another_machine(out):
    manifest = Manifest.read(out)
    manifest.launches[0]["hardware"]["processor"] = "Another"
    manifest.write(out)


def test_merged_seeds_equal_one_study_and_keep_each_launch(tmp_path):
    a, b, whole, merged = (tmp_path / name for name in ("a", "b", "whole", "merged"))
    for out, seeds in ((a, [0]), (b, [0, 1]), (whole, [0, 1])):
        run_study_here(STUDY | {"seeds": seeds}, out)
    on_another_machine(b)
    before = snapshot(a) | snapshot(b)
    assert main(["merge", str(a), str(b), "--out", str(merged)]) == 0
    assert snapshot(a) | snapshot(b) == before
    assert all_results(merged) == all_results(whole)
    assert "Another" in (merged / "report.html").read_text()
    runs = snapshot(merged / "runs")
    assert len(run_study_here(STUDY | {"seeds": [0, 1]}, merged).launches) == 2
    assert snapshot(merged / "runs") == runs


def test_halves_of_a_grid_are_tuned_as_one(tmp_path):
    for lr in (1e-4, 1):
        run_study_here(TINY | {"validation": 0.3, "tune": {"lr": [lr]}}, tmp_path / str(lr))
    merge_folders([tmp_path / "0.0001", tmp_path / "1"], tmp_path / "merged")
    merged = Manifest.read(tmp_path / "merged")
    assert [run.tuned["lr"] for run in merged.runs] == [1e-4, 1]
    assert not due_runs(merged, tmp_path / "merged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": [1], "lr": 0.5}, "'FedAvg' differs between .* lr was 0.1, now 0.5"),
        ({"arms": [{"name": "Other"}]}, r"differ in the code of the model \(merged_net:build\)"),
    ],
)
def test_a_real_conflict_is_refused_and_leaves_nothing(tmp_path, change, message):
    net = "from torch import nn\ndef build(shape, classes):\n    return nn.Linear(3, classes{})\n"
    config = TINY | {"model": "merged_net:build", "code-dir": str(tmp_path)}
    for name, text, own in (("a", "", {}), ("b", ", bias=True", change)):
        (tmp_path / "merged_net.py").write_text(net.format(text))
        run_study_here(config | own, tmp_path / name)
    with pytest.raises(ValueError, match=message):
        merge_folders([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_one_run_may_differ_only_between_different_machines(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    run_study_here(TINY, a)
    store = Manifest.read(shutil.copytree(a, b)).runs[0].store(b)
    last = store.rounds()[-1]
    outcome = read_json(store.outcome_file)
    store.rewind(1)
    store.commit(last | {"loss": last["loss"] + 1e-7})
    outcome["crc32"] |= store.checksums(outcome)
    write_json(store.outcome_file, outcome)
    with pytest.raises(ValueError, match="has other results"):
        merge_folders([a, b], tmp_path / "merged")
    on_another_machine(b)
    assert f"Those of {a} are kept" in merge_folders([a, b], tmp_path / "merged")[0]
    with pytest.raises(ValueError, match="not empty"):
        merge_folders([a, b], tmp_path / "merged")


def test_a_longer_half_of_a_grid_does_not_win_by_its_length(tmp_path):
    for lr, rounds in ((0.1, 1), (1, 2)):
        own = {"validation": 0.3, "tune": {"lr": [lr]}, "num-server-rounds": rounds}
        run_study_here(TINY | own, tmp_path / str(lr))
    merged = tmp_path / "merged"
    merge_folders([tmp_path / "0.1", tmp_path / "1"], merged)
    (due,) = due_runs(Manifest.read(merged), merged)
    assert (due.tuned, due.rounds) == ({"lr": 0.1}, 2)
