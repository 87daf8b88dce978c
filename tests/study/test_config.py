import re
import tomllib

import pytest

from tests.private_flower import ROOT
from unbitrium_flwr.cli import main
from unbitrium_flwr.results.tuning import count_runs
from unbitrium_flwr.study.config import read_study

MISTAKES = [
    ("local-epoch = 3", "unknown key 'local-epoch'. Did you mean 'local-epochs'?"),
    ("rounds = 3", "Did you mean 'num-server-rounds'?"),
    ("[[arms]]\nstrategy = 'fedprox'\nmu = 1", "Did you mean 'proximal-mu'?"),
    ("strategy = 'fedprocs'", "Did you mean 'fedprox'?"),
    ("dataset = 'fashionmnist'", "Did you mean 'fashion-mnist'?"),
    ("mixture = 'bimodel'", "bimodal"),
    ("lr = -1", "lr = -1: input should be greater than 0"),
    ("lr = nan", "finite"),
    ("lr = '0.1'", "lr = '0.1'"),
    ("batch-size = true", "batch-size = True"),
    ("seeds = []", "seeds"),
    ("seeds = [1, 1]", "the seed 1 occurs twice"),
    ("seed = 1\nseeds = [2]", "seed or seeds"),
    ("proximal-mu = 1", 'no effect on any arm: it needs strategy = "fedprox"'),
    ("[[arms]]\nproximal-mu = 1", "proximal-mu has no effect here"),
    ("[[arms]]\n[[arms]]", "the arm name 'FedAvg' occurs twice"),
    ("[[arms]]\nlr = 1\n[sweep]\nlr = [1, 2]", "both swept and set"),
    ("[sweep]\nseed = [1, 2]", "seeds = [0, 1, 2]"),
    ("[sweep]\nlearning-rate = [1, 2]", "Did you mean 'lr'?"),
    ("[sweep]\nlr = 1", "valid list"),
    ("baseline = 'FedAv'", "Did you mean 'FedAvg'?"),
    ("stragglers = 0.5\nlocal-epochs = 1", "local-epochs must be 2 or more"),
    ("strategy = 'fednova'\noptimizer = 'adam'", "counts steps of SGD"),
    ("partitioner = 'dirichlet'\npartitioner-options = {alfa = 1}", "Did you mean 'alpha'?"),
    ("model = 'nowhere:build'", "cannot find the module"),
    ("data-dir = 'nowhere'", "there is no folder"),
    ("lr = 0,1", "line 1"),
    ("[tune]\nlr = [1, 2]", "add `validation = 0.1`"),
    ("validation = 0.1\n[tune]", "nothing to tune"),
    ("validation = 0.1\n[tune]\nlr = 1", "in [tune], lr needs a valid list"),
    ("validation = 0.1\n[tune]\nlr = [1, -1]", "lr = -1: input should be greater than 0"),
    ("validation = 0.1\n[tune]\nproximal-mu = [1, 2]", "no effect on any arm"),
    ("validation = 0.1\ntune-seeds = 2\n[tune]\nlr = [1, 2]", "only 1 seeds"),
    ("[tune]\nmixture = ['bimodal', 'temporal']", "mixture cannot be tuned"),
    ("[tune]\nlr = [1, 2]\n[sweep]\nlr = [1, 2]", "both swept and tuned"),
    ("options = {beta = 1}", "options.beta has no effect on any arm"),
    ("[[arms]]\nstrategy = 'feddyn'\noptions = {alfa = 1}", "Did you mean 'alpha'?"),
    ("references = ['centralised']", "Did you mean 'centralized'?"),
    ("references = ['iid']\nbaseline = 'IID'", "cannot be the baseline"),
    ("references = ['iid']\n[[arms]]\nname = 'IID'", "'IID' occurs twice"),
    ("trackers = ['tensorbord']", "Did you mean 'tensorboard'?"),
    ("last-rounds = 11", "only 10 rounds"),
    ("[sweep]\ndataset = ['synthetic:0,1', 'synthetic:1,1.0']", "differ only in alpha"),
    ("[sweep]\ntask = ['classification', 'regression']", "no score in common"),
    ("", "holds no settings"),
    ("dataset = 'synthetic_mine:load'", "cannot find the module"),
    (f"seeds = {list(range(101))}\n[sweep]\nlr = {list(range(1, 101))}", "the limit is 10,000"),
]


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "study.toml"
    path.write_bytes(text.encode(encoding))
    return read_study(path, None)


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[text[:30] for text, _ in MISTAKES])
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"(?s)study\.toml: .*{re.escape(message)}"):
        read(tmp_path, text)


def test_a_bad_config_ends_the_command_before_anything_is_written(tmp_path, capsys):
    (tmp_path / "study.toml").write_text("epochs = 3")
    assert main(["study", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 1
    assert "'local-epochs'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_arms_seeds_and_sweeps_multiply():
    arms = [{"strategy": "fedprox", "proximal-mu": [0, 0.5]}, {}]
    manifest = read_study({"seeds": [3, 4], "arms": arms, "sweep": {"lr": [1, 2]}}, None)
    planned = {(r.arm, r.settings["lr"], r.seed) for r in manifest.runs}
    names = ("FedProx mu=0", "FedProx mu=0.5", "FedAvg")
    assert planned == {(name, lr, seed) for name in names for lr in (1, 2) for seed in (3, 4)}
    assert manifest.baseline == "FedAvg"


def test_a_file_as_people_type_it_gives_the_same_runs(tmp_path):
    clean = read(tmp_path, "local-epochs = 3\n[[arms]]\nstrategy = 'fedprox'\n")
    typed = "# Mine\r\n\r\nDataset='Digits'\r\nLocal_Epochs=3\r\n[[Arms]]\r\n\tStrategy = 'FedProx'"
    assert read(tmp_path, typed, "utf-8-sig").runs == clean.runs


def test_arm_names_cannot_leave_the_results_folder(tmp_path):
    names = ["../../up", "A/b", "a/B", "..", "μ"]
    runs = read_study({"arms": [{"name": name} for name in names]}, None).runs
    folders = {run.store(tmp_path).folder.resolve() for run in runs}
    assert len(folders) == len(names)
    assert {folder.parent for folder in folders} == {tmp_path.resolve() / "runs"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_every_shipped_config_is_valid(path):
    assert read_study(path, None).title == tomllib.loads(path.read_text())["title"]


def test_init_writes_a_valid_config_and_overwrites_nothing(tmp_path):
    path = tmp_path / "mine.toml"
    assert main(["init", str(path)]) == 0
    assert count_runs(read_study(path, None))[0] == 3 * (1 + 2 + 1 + 1) + 4 * 2
    path.write_text("lr = 1")
    assert main(["init", str(path)]) == 1
    assert path.read_text() == "lr = 1"
