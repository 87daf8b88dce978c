"""The example apps, through `flwr run`, on real Flower processes."""

import json
import re

import numpy as np
import pytest
from classifier.client_app import LogisticClient

pytestmark = pytest.mark.flower


def reported(output, statistic):
    return [float(x) for x in re.findall(rf"Round \d: drift [^|]*?{statistic} ([\d.e+-]+)", output)]


def regression_step(weights, node):
    """Ten steps of gradient descent on the example's data, in closed form."""
    inputs = np.random.default_rng(node).normal(size=(200, 3))
    best = np.array([2.0, -1.0, 0.1 * node])
    shrink = np.linalg.matrix_power(np.eye(3) - 0.2 * inputs.T @ inputs / 200, 10)
    return best + shrink @ (weights - best)


def test_a_deployment_survives_a_node_that_sends_nan_and_one_that_dies(flower):
    flower.start_superlink()
    for node in range(4):
        flower.start_supernode(
            f"node{node}", f"partition-id={node} diverged={json.dumps(node == 3)}"
        )
    flower.submit("examples/message_api", "--run-config", "num-rounds=2 round-timeout=45")
    # Node 2 dies with the second round's work in hand.
    flower.wait_until(lambda: flower.log("node2").count("Receiving: train") == 2 or flower.ended())
    flower.kill("node2")
    output = flower.output()

    weights, drifts = np.ones(3), []
    for nodes in ([0, 1, 2], [0, 1]):
        models = np.array([regression_step(weights, node) for node in nodes])
        drifts.append(np.linalg.norm(models - weights, axis=1).mean())
        weights = models.mean(axis=0)
    counts = re.findall(r"(\d) clients, (\d) rejected, (\d) failed", output)
    assert counts == [("3", "1", "0"), ("2", "1", "1")], output
    assert output.count("holds NaN") == 1
    assert reported(output, "mean") == pytest.approx(drifts, rel=1e-3)
    assert reported(output, "max") == []
    assert json.loads(re.search(r"Final weights: (.*\])", output)[1]) == pytest.approx(weights)


def test_a_numpy_client_simulation_reports_drift(flower):
    flower.start_superlink("--simulation")
    flower.submit("examples/numpy_client", "--federation-config", "num-supernodes=5")
    output = flower.output()

    weights, drifts = np.full(4, 0.5), []
    for _ in range(3):
        fits = [LogisticClient(node).fit([weights], {"proximal_mu": 0.1}) for node in range(5)]
        models = np.array([arrays[0] for arrays, _, _ in fits])
        drifts.append(np.linalg.norm(models - weights, axis=1))
        weights = models.mean(axis=0)
    for name in ("mean", "max", "std"):
        expected = getattr(np, name)(drifts, axis=1)
        assert reported(output, name) == pytest.approx(expected, rel=1e-3), output
    assert "'drift-severity': [(1, 3)" in output  # in Flower's History
    losses = [float(loss) for loss in re.findall(r"round \d: ([\d.]+)", output)]
    assert losses[0] > losses[1] > losses[2]
