"""Each tracker writes through its real library, offline, and is read back by that library."""

import json
import subprocess
import sys

import pytest

from tests.in_process import run_study_here
from tests.study.tiny import TINY
from unbitrium_flwr.study import run_study
from unbitrium_flwr.study.progress import StudyProgress

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = folder.glob("tensorboard/FedAvg, seed 0 *")
    return [(e.step, e.value) for e in EventAccumulator(str(run)).Reload().Scalars("accuracy")]


def in_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("Study").experiment_id])
    assert (run.info.status, run.data.params["arm"]) == ("FINISHED", "FedAvg")
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "accuracy"))


def in_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns)
    assert len({file.name for file in files}) == 1, "a continued run must keep its id"
    points = []
    for content in (file.read_bytes() for file in files):
        place = 7  # LevelDB's log format: after the header, each record has 7 bytes before it.
        while place < len(content):
            size = int.from_bytes(content[place + 4 : place + 6], "little")
            items = Record.FromString(content[place + 7 : place + 7 + size]).history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            points += [(row["_step"], row["accuracy"])] if "accuracy" in row else []
            place += 7 + size
    return points


def track(manifest, out):
    progress = StudyProgress(manifest, out, show_rounds=False, quiet=True)
    with progress.trackers:
        assert progress.all_finished()


@pytest.mark.parametrize("read", [in_tensorboard, in_mlflow, in_wandb])
def test_a_continued_and_renamed_arm_sends_each_round_once(tmp_path, monkeypatch, capsys, read):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "out"
    for rounds, name in ((2, "FedAvg"), (3, "Renamed")):
        config = TINY | {"num-server-rounds": rounds, "trackers": [read.__name__[3:]]}
        manifest = run_study_here(config | {"arms": [{"name": name}]}, out)
        track(manifest, out)
    (run,) = manifest.runs
    assert "The tracker" not in capsys.readouterr().err
    expected = [(row["round"], pytest.approx(row["accuracy"])) for row in run.store(out).rounds()]
    assert read(out / "trackers") == expected
    assert not (tmp_path / "mlruns").exists()


def test_a_failing_tracker_ends_no_study_and_catches_up_later(tmp_path, capsys):
    manifest = run_study_here(TINY | {"trackers": ["tensorboard"]}, tmp_path)
    (tmp_path / "trackers").mkdir()
    (tmp_path / "trackers/tensorboard").write_text("in the way")
    track(manifest, tmp_path)
    assert "The tracker tensorboard failed" in capsys.readouterr().err
    (tmp_path / "trackers/tensorboard").unlink()
    track(manifest, tmp_path)
    assert len(in_tensorboard(tmp_path / "trackers")) == 3


def test_a_missing_library_is_named_before_the_study_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[wandb\]"'):
        run_study(TINY | {"trackers": ["wandb"]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_tracker_is_a_callback_that_needs_no_torch_and_no_closing(tmp_path):
    code = f"""
import sys; sys.modules.update(dict.fromkeys(["torch", "pandas", "ray"]))
from unbitrium_flwr.trackers import TensorBoard
TensorBoard({str(tmp_path / "tensorboard/FedAvg, seed 0 x")!r})(7, {{"accuracy": 0.5, "list": [1]}})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert in_tensorboard(tmp_path) == [(7, 0.5)]
