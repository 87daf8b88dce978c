"""The code in the README and the docs runs as written."""

import importlib
import itertools
import re
import shlex
import tomllib

import numpy as np
import pandas as pd
import pytest
from flwr.app import ArrayRecord

from tests.in_process import LocalGrid, run_study_here, series
from tests.private_flower import ROOT
from tests.report.by_hand import said
from tests.study.tiny import TINY
from tests.training.test_table_data import patients
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.cli import main
from unbitrium_flwr.results.tuning import choose, needed_runs
from unbitrium_flwr.study.config import StudyTable

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def pages_with(language):
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.flower] * ("run_study(" in text))
        for page in PAGES
        if (text := "".join(blocks(page, language)))
    ]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
        if "@app.train()" in block:
            start = ArrayRecord(names["model"].state_dict())
            names["strategy"].inner.fraction_evaluate = 0.0
            result = names["strategy"].start(LocalGrid(4, names["app"]), start, num_rounds=2)
            metrics = result.train_metrics_clientapp[2]
            assert metrics["drift-clients"] == 4 and metrics["drift-mean"] > 0
            assert metrics.get("control-confirmed", 1) == 1


@pytest.mark.parametrize("page", pages_with("toml"))
def test_toml_blocks_are_studies(page, tmp_path):
    patients()[0].assign(notes=range(300)).to_csv(tmp_path / "sites.csv", index=False)
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block)
    for number, block in enumerate(blocks(page, "toml")):
        if "project" in tomllib.loads(block):  # An app's pyproject.toml
            continue
        out = tmp_path / str(number)
        manifest = run_study_here(tomllib.loads(block) | {"code-dir": str(tmp_path)}, out)
        needed = needed_runs(manifest, choose(manifest, out))
        assert {run.store(out).outcome()["status"] for run in needed} == {"finished"}
        losses = [series(run.store(out), "loss") for run in needed]
        assert any(loss[-1] < loss[0] for loss in losses), block


def commands(*names):
    """`study` starts Flower, and runs in test_on_ray.py."""
    lines = "".join(block for page in PAGES for block in blocks(page, "sh"))
    found = re.findall(rf"(?m)^unbitrium-flwr ((?:{'|'.join(names)}) .*)", lines)
    assert found
    return [shlex.split(command, comments=True) for command in found]


def test_commands_write_the_files_that_they_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50, rng.dirichlet(np.ones(10), 60))
    np.savetxt("counts.csv", counts, fmt="%d", delimiter=",")
    for words in commands("partition", "fit"):
        assert main(words) == 0, words
        for name in (word for word in words if re.fullmatch(r"\w+\.[a-z]{3,}", word)):
            assert (tmp_path / name).stat().st_size, words


@pytest.mark.parametrize("words", commands("report", "merge"), ids=" ".join)
def test_commands_on_results_keep_every_folders_seed(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = list(itertools.takewhile(lambda word: not word.startswith("--"), words[1:]))
    for seed, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True)
        run_study_here(TINY | {"seeds": [seed]}, tmp_path / folder)
    assert main(words) == 0
    target = folders[0] if len(folders) == 1 else "comparison"
    target = words[words.index("--out") + 1] if "--out" in words else target
    assert set(pd.read_csv(f"{target}/rounds.csv")["seed"]) == set(range(len(folders)))


def test_the_first_table_has_four_tuned_arms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = commands("init")[0]
    assert main(words) == 0
    shorter = {"seeds": [0], "num-server-rounds": 1, "last-rounds": 1}
    run_study_here(tomllib.loads((tmp_path / words[1]).read_text()) | shorter, tmp_path / "out")
    lines = said(tmp_path / "out")[1]
    assert list(lines) == ["FedAvg", "FedProx", "SCAFFOLD", "Auto"]
    assert all(line["lr"] > 0.1 and not line["learned-nothing"] for line in lines.values())


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "examples" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_the_reference_has_every_setting_and_only_real_names():
    text = (ROOT / "docs" / "reference.md").read_text()
    documented = dict(
        re.findall(r"(?m)^\| `([a-z-]+)` \| ?(.*?) ?\|", text.partition("## Data")[0])
    )
    assert documented.keys() >= {*Host.key_names(), *StudyTable.key_names()}
    for key, default in RunSettings().model_dump().items():
        assert tomllib.loads(f"value = {documented[key].strip('`')}")["value"] == default
    for module, names in re.findall(r"(?m)^\| `(unbitrium_flwr[.\w]*)` \| (.*?) \|", text):
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(importlib.import_module(module), name)
