"""Seeded cohorts, which stored runs depend on."""

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, FedProx

from tests.strategies.harness import Nodes, record
from unbitrium_flwr import DriftStrategy
from unbitrium_flwr.strategies import Scaffold, sample_repeatably
from unbitrium_flwr.strategies.flower.sampling import configure_cohort, population

MODEL, GRID = record({"w": np.ones(2)}), Nodes(20)


def places(messages):
    return [GRID.ids.index(message.metadata.dst_node_id) for message in messages]


def drawn(size, server_round, stream=1):
    return sorted(np.random.default_rng([7, stream, server_round]).choice(20, size, replace=False))


@pytest.mark.parametrize("kind", [FedAvg, FedProx, Scaffold])
def test_the_copy_keeps_its_class_and_its_settings(kind):
    original = kind(fraction_train=0.25, fraction_evaluate=0.1, min_available_nodes=15)
    strategy = sample_repeatably(sample_repeatably(original, 0), 7, nodes=GRID.ids)
    assert type(strategy) is kind and "configure_train" not in vars(original)
    assert places(strategy.configure_train(3, MODEL, ConfigRecord(), GRID)) == drawn(5, 3)
    assert places(strategy.configure_evaluate(3, MODEL, ConfigRecord(), GRID)) == drawn(2, 3, 2)
    assert (strategy.min_train_nodes, strategy.min_available_nodes) == (2, 15)
    strategy.min_train_nodes, strategy.fraction_evaluate = 9, 0.0
    assert places(strategy.configure_train(4, MODEL, ConfigRecord(), GRID)) == drawn(9, 4)
    assert not strategy.configure_evaluate(4, MODEL, ConfigRecord(), GRID)


def test_a_subclass_may_set_each_rounds_fraction():
    class Growing(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.fraction_train = server_round / 4
            yield from super().configure_train(server_round, arrays, config, grid)

    strategy = sample_repeatably(Growing(), 7, nodes=GRID.ids)
    for number in (1, 2, 3):
        sent = strategy.configure_train(number, MODEL, ConfigRecord(), GRID)
        assert places(sent) == drawn(5 * number, number)


@pytest.mark.parametrize("size", [1, 6, 20])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_wrapped_strategy_takes_the_whole_cohort_and_can_see_the_population(size, seeded):
    class Counting(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["population"] = len(population(grid))
            return super().configure_train(server_round, arrays, config, grid)

    inner = Counting(fraction_train=0.1, min_available_nodes=10)
    inner = sample_repeatably(inner, 0) if seeded else inner
    strategy = DriftStrategy(DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, size))
    sent = configure_cohort(strategy, 2, MODEL, ConfigRecord(), GRID, size=size, seed=7)
    assert places(sent) == drawn(size, 2)
    assert sent[0].content["config"]["population"] == 20
    assert (inner.min_train_nodes, inner.min_available_nodes) == (2, 10)


def test_the_log_does_not_give_the_cohort_as_the_population(caplog):
    FedAvg(fraction_train=0.25).configure_train(1, MODEL, ConfigRecord(), GRID)
    configure_cohort(FedAvg(), 1, MODEL, ConfigRecord(), GRID, size=5, seed=7)
    assert "out of 20" in caplog.text and "out of 5" not in caplog.text
