"""Living with a study: changing its config, and what can happen to its files."""

import json
import shutil

import pytest

from tests.in_process import run_study_here
from tests.study.tiny import TINY, all_results, snapshot
from unbitrium_flwr.app.folder import prepare_folder
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study import load_rounds, run_study
from unbitrium_flwr.study.config import read_study
from unbitrium_flwr.study.progress import StudyProgress

STUDY = TINY | {"arms": [{"strategy": "scaffold"}]}
LONGER = STUDY | {"num-server-rounds": 4}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    run_study_here(STUDY, folder / "short")
    run_study_here(LONGER, folder / "long")
    return folder


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made / "short", tmp_path / "out")


def test_adding_seeds_and_arms_runs_only_what_is_new(out, tmp_path):
    before = snapshot(out / "runs")
    more = STUDY | {"seeds": [1, 0], "arms": [{}, *STUDY["arms"]]}
    for folder in (out, tmp_path / "at-once"):
        run_study_here(more, folder)
    assert before.items() < snapshot(out / "runs").items()
    assert all_results(out) == all_results(tmp_path / "at-once")


def test_more_rounds_continue_a_finished_run(made, out):
    timings = [row.get("seconds") for row in Manifest.read(out).runs[0].store(out).rounds()]
    (run,) = run_study_here(LONGER, out).runs
    assert [row.get("seconds") for row in run.store(out).rounds()[:3]] == timings
    assert all_results(out) == all_results(made / "long")


def test_an_arm_can_be_renamed_dropped_and_brought_back_without_running_again(out):
    before = snapshot(out / "runs")
    run_study_here(STUDY | {"arms": [{"name": "Ours", "strategy": "scaffold"}]}, out)
    assert snapshot(out / "runs") == before and set(load_rounds(out)["arm"]) == {"Ours"}

    # Another arm takes the first one's name, and must not get its folder.
    other = read_study(STUDY | {"arms": [{"name": "SCAFFOLD"}]}, None)
    assert prepare_folder(other, out) == [
        f"Not in this config, and kept in {out}: 1 of the stored runs."
    ]
    run_study_here(STUDY | {"arms": [{"name": "SCAFFOLD"}]}, out)
    both = snapshot(out / "runs")
    assert before.items() < both.items()

    run_study_here(STUDY | {"arms": [{}, *STUDY["arms"]]}, out)
    assert snapshot(out / "runs") == both and set(load_rounds(out)["arm"]) == {"FedAvg", "SCAFFOLD"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "lr was 0.1, now 0.5"),
        ({"num-server-rounds": 1}, "num-server-rounds was 2, now 1"),
        ({"arms": [{"name": "SCAFFOLD", "strategy": "fednova"}]}, "strategy was 'scaffold'"),
    ],
)
def test_a_changed_arm_is_refused_and_nothing_is_touched(out, change, message):
    before = snapshot(out)
    with pytest.raises(ValueError, match=message):
        run_study(STUDY | change, out)
    assert snapshot(out) == before


def cut(content):
    return content[: len(content) // 2]


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def edited(content):
    return content.replace(b'"accuracy": 0.', b'"accuracy": 0.9')


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        *(("rounds.jsonl", harm) for harm in (None, cut, edited, lambda content: content * 2)),
        *(("model.safetensors", harm) for harm in (None, flipped)),
        *((name, cut) for name in ("outcome.json", "inputs.json", "clients.safetensors")),
        *((name, None) for name in ("inputs.json", "clients.safetensors")),
    ],
)
def test_a_damaged_run_is_named_set_aside_and_made_again(made, out, file, harm):
    (path,) = out.glob(f"runs/*/{file}")
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    (note,) = prepare_folder(read_study(STUDY, None), out)
    assert file in note and "made again" in note and len(list(out.glob("damaged/*"))) == 1
    run_study_here(STUDY, out)
    assert all_results(out) == all_results(made / "short")


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("file", ["checkpoint.safetensors", "client-states/0-2.safetensors"])
def test_a_run_never_goes_on_from_damaged_state(made, out, file, finished):
    (path,) = out.glob(f"runs/*/{file}")
    path.write_bytes(flipped(path.read_bytes()))
    if not finished:
        next(out.glob("runs/*/outcome.json")).unlink()
    run_study_here(LONGER, out)
    assert all_results(out) == all_results(made / "long")


def test_other_line_ends_are_no_damage(out):
    for path in out.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert prepare_folder(read_study(STUDY, None), out) == []


def test_another_kind_of_device_must_be_asked_for(out):
    manifest = Manifest.read(out)
    manifest.launches[0]["hardware"]["device"] = "mps"
    manifest.write(out)
    with pytest.raises(ValueError, match=r'computed on the device mps.*device = "mps"'):
        run_study_here(LONGER, out)
    run_study_here(LONGER | {"device": "cpu"}, out)
    assert len(Manifest.read(out).launches) == 2


def test_progress_shows_only_the_new_rounds(out, capsys):
    manifest = read_study(LONGER, None)
    prepare_folder(manifest, out)
    progress = StudyProgress(manifest, out, show_rounds=True, quiet=False)
    assert not progress.all_finished()
    run_study_here(LONGER, out)
    assert progress.all_finished()
    assert [line.split()[4] for line in capsys.readouterr().out.splitlines()] == ["3", "4"]


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        run_study(STUDY, tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_finished_study_returns_its_rounds_without_starting_flower(out):
    assert run_study(STUDY, out, quiet=True)["round"].tolist() == [0, 1, 2]
    assert not (out / "flower.log").exists()


def test_a_later_format_is_refused(out):
    path = out / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="version 99; upgrade"):
        load_rounds(out)
