"""The repository's root as a Flower app, with Flower's default settings."""

import re

import pytest

from tests.in_process import results, run_app, series
from unbitrium_flwr.results.manifest import Manifest

pytestmark = pytest.mark.flower

BROKEN_MODEL = """
from torch import nn
class Broken(nn.Linear):
    def forward(self, inputs):
        raise ArithmeticError("the clients' own words")
def build(shape, classes):
    return Broken(1, 1)
"""


def test_a_bare_run_learns_and_reports_drift_and_a_broken_one_fails(flower, tmp_path):
    flower.submit(".")
    output = flower.output()
    assert "20 clients on 2 SuperNodes" in output, output
    (out,) = tmp_path.glob("results/run-*")
    store = Manifest.read(out).runs[0].store(out)
    # That path is checked against gradients and distances worked out by hand.
    assert results(store) == results(run_app(tmp_path / "here"))
    accuracy = series(store, "accuracy")
    assert accuracy[0] < 0.2 < 0.7 < accuracy[-1]
    printed = re.findall(r"\| drift mean (\S+) max (\S+) std (\S+) \|.*severity (\w+)", output)
    assert len(printed) == 10
    for row, (*drift, severity) in zip(store.rounds()[1:], printed, strict=True):
        stored = [row[f"drift-{name}"] for name in ("mean", "max", "std")]
        assert list(map(float, drift)) == pytest.approx(stored, rel=1e-3)
        assert severity == ("Low" if row["relative-drift-mean"] < 0.1 else "Moderate")

    (tmp_path / "broken.py").write_text(BROKEN_MODEL)
    flower.submit(".", "--run-config", f"model='broken:build' code-dir='{tmp_path}'")
    assert re.search(r"A client failed: .*the clients' own words", flower.output())
    flower.start("list", "flwr", "list", "--format", "json")
    assert re.findall(r"finished:(\w+)", flower.output("list")) in (
        ["completed", "failed"],
        ["failed", "completed"],
    )
