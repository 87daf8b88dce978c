"""The code in the README and the docs runs as written."""

import importlib
import re
import shlex
import tomllib

import numpy as np
import pytest
from flwr.app import ArrayRecord

from tests.in_process import LocalGrid, run_study_here
from tests.private_flower import ROOT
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
        out = tmp_path / str(number)
        manifest = run_study_here(tomllib.loads(block) | {"code-dir": str(tmp_path)}, out)
        needed = needed_runs(manifest, choose(manifest, out))
        assert {run.store(out).outcome()["status"] for run in needed} == {"finished"}


def test_commands(tmp_path, monkeypatch):
    """Those that start Flower run in test_on_ray.py and test_flwr_run.py."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50, rng.dirichlet(np.ones(10), 60))
    np.savetxt("counts.csv", counts, fmt="%d", delimiter=",")
    lines = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"(?m)^unbitrium-flwr ((?:init|partition|fit) .*)", lines)
    assert [main(shlex.split(command)) for command in commands] == [0] * len(commands) != []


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
