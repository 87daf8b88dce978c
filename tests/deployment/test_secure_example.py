"""The example of SecAgg+, DP and auto, through Flower's own workflow and mods."""

import tomllib

import numpy as np
import pytest
from clinics import client_app, server_app

from tests.private_flower import ROOT
from tests.strategies.loops import Grid, context
from tests.strategies.test_differential_privacy import assert_epsilon
from tests.strategies.test_live import store_of
from unbitrium_flwr.cli import main

PROJECT = tomllib.loads((ROOT / "examples/secure_private/pyproject.toml").read_text())


def test_it_learns_under_masks_and_noise_and_goes_on_with_the_budget_spent(tmp_path):
    np.random.seed(0)  # noqa: NPY002 - Flower's noise comes from there
    settings = {"num-nodes": 6, "noise-multiplier": 0.5, "drift-noise": 0.01, "out": str(tmp_path)}
    for rounds in (2, 4):
        grid, server = Grid([client_app.app] * 6), context(0)
        for index, node in enumerate(grid.contexts):
            node.node_config["partition-id"] = index
        server.run_config.update(PROJECT["tool"]["flwr"]["app"]["config"] | settings)
        server.run_config["num-rounds"] = rounds
        server_app.app(grid, server)

    assert not any(
        arrays for reply in grid.heard for arrays in reply.content.array_records.values()
    )
    before, *rows = store_of(tmp_path).rounds()
    assert before["server/accuracy"] < 0.75 and rows[-1]["server/accuracy"] > 0.85
    assert rows[0]["drift-mean"] == pytest.approx(0.5, abs=5 * rows[0]["drift-noise"])  # all clip
    assert len(rows) == 4 and all("control-momentum" in row for row in rows)
    for row in rows:
        assert_epsilon(row["privacy-epsilon"], [0.5, 0.01] * row["round"], exact=False)
    assert main(["report", str(tmp_path)]) == 0
    assert "privacy-epsilon" in (tmp_path / "rounds.csv").read_text()
