"""A real SuperLink and SuperNodes are killed, in an app that lists this package as the docs do."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.deployment.test_examples import regression_step
from tests.private_flower import ROOT
from tests.strategies.loops import MESSAGE, run
from tests.strategies.test_live import store_of
from unbitrium_flwr import DriftController
from unbitrium_flwr.cli import main

pytestmark = pytest.mark.flower

NOISE, ROUNDS = 1e-7, 4  # so little noise that two runs can be compared
WRAP = f"""
    import unbitrium_flwr
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private

    print("Loaded from", unbitrium_flwr.__file__)
    strategy = DriftStrategy(
        Private(strategy, {NOISE}, 9.0, 2),
        controller=unbitrium_flwr.DriftController.auto(),
        delta=1e-5,
        out=OUT,
    )
"""


def sources(folder, env):
    """Return a git URL and a wheel of this working tree."""
    shutil.copytree(ROOT / "unbitrium_flwr", folder / "unbitrium_flwr")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        [*git, "init", "-q"],
        [*git, "add", "."],
        [*git, "commit", "-qm", "All"],
        [*git, "tag", "pinned"],
        [sys.executable, "-m", "uv", "build", "-q", "--wheel", "--python", sys.executable],
    ):
        subprocess.run(command, cwd=folder, env=env, check=True)
    return f"git+{folder.as_uri()}@pinned", next(folder.glob("dist/*.whl")).as_uri()


def submit(flower, source, out):
    app = flower.folder / "app"
    shutil.copytree(ROOT / "examples/message_api", app, dirs_exist_ok=True)
    project, server = app / "pyproject.toml", app / "regression/server_app.py"
    line = f'dependencies = ["unbitrium-flwr @ {source}"]'
    project.write_text(project.read_text().replace("dependencies = []", line))
    wrap = WRAP.replace("OUT", repr(str(out)))
    server.write_text(re.sub(r".*the line that changed", lambda _: wrap, server.read_text()))
    flower.start_superlink()
    for node in range(2):
        flower.start_supernode(f"node{node}", f"partition-id={node}")
    flower.submit(app, "--run-config", f"num-rounds={ROUNDS} num-nodes=2")


def test_a_killed_deployment_ends_as_an_unbroken_one_with_its_budget_spent(flower, tmp_path):
    out, (url, wheel) = tmp_path / "live", sources(tmp_path / "clone", flower.env)
    submit(flower, url, out)
    flower.wait_until(lambda: flower.log("node0").count("Receiving: train") == 4 or flower.ended())
    flower.close()
    assert "runtime-envs" in re.search("Loaded from.*", flower.log("run"))[0]
    assert [row["round"] for row in store_of(out).rounds()] == [1, 2, 3]
    assert main(["report", str(out)]) == 0

    submit(flower, wheel, out)
    output = flower.output()
    assert "Resuming after round 3" in output, output
    assert "runtime-envs" in re.search("Loaded from.*", output)[0]
    assert flower.log("node0").count("Receiving: train") == 1

    told = []
    private = MESSAGE.flower.DifferentialPrivacyServerSideFixedClipping(MESSAGE.make(), NOISE, 9, 2)
    options = {"controller": DriftController.auto(), "on_round": lambda _, m: told.append(m)}
    nodes = [lambda sent, _, k=k: ([regression_step(sent[0], k)], 200) for k in range(2)]
    whole, _ = run(MESSAGE, MESSAGE.wrap(private, delta=1e-5, **options), [np.ones(3)], nodes, 4)
    final = json.loads(re.search(r"Final weights: (.*\])", output)[1])
    assert final == pytest.approx(whole[0], abs=1e-5)
    for key in ("privacy-epsilon", "control-momentum", "control-averaging"):
        stored = [row[key] for row in store_of(out).rounds()]
        assert stored == pytest.approx([metrics[key] for metrics in told], rel=0.01, abs=0.01)
    assert any(stored)
