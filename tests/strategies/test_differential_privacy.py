"""Around Flower's DP wrappers, nothing skips the noise, and the noise tells of no update."""

from unittest.mock import Mock

import numpy as np
import pytest

from tests.strategies.harness import APIS, Client, small_model, trained
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import Decision

MESSAGE, FIT = APIS
SIZE = 20_000
ZEROS = {"w": np.zeros(SIZE)}
AT_THE_CLIP = Client({"w": np.full(SIZE, SIZE**-0.5)})


def private(api, sampled, noise=0.01, inner=None, **options):
    wrapper = api.flower.DifferentialPrivacyServerSideFixedClipping
    return wrapper(inner or api.make(), noise, 1.0, sampled, **options)


def accountant():
    accounting = pytest.importorskip("flwr.supercore.privacy_accounting")
    method = accounting.SamplingMethod.NO_AMPLIFICATION
    config = Mock(sampling_method=method, population_size=4, max_epsilon=None)
    return Mock(config=config, get_privacy_spent=lambda: Mock(epsilon=1, delta=0, num_releases=1))


def test_exact_drift_is_released_only_on_request(api, warnings):
    model = small_model()
    _, metrics = api.run(api.wrap(private(api, 6)), model, trained(model, 6))
    assert {key for key in metrics if "drift" in key} == {
        f"drift-{count}" for count in ("clients", "rejected", "failed")
    }
    assert "exact_drift=True" in warnings()[0]
    asked = api.wrap(private(api, 6), exact_drift=True)
    assert "drift-max" in api.run(asked, model, trained(model, 6))[1]


def test_a_privacy_wrapper_on_the_outside_is_refused_before_any_client_trains(api):
    with pytest.raises(ValueError, match="around the differential-privacy wrapper"):
        api.prepare(private(api, 1, inner=api.wrap(api.make())), ZEROS, [AT_THE_CLIP])


@pytest.mark.parametrize("missing", [Client(silent=True), Client({"w": b""}), Client(ZEROS)])
def test_the_noise_is_the_multiplier_times_what_one_client_can_do(api, missing):
    strategy = api.wrap(private(api, 10))
    step = api.run(strategy, ZEROS, [AT_THE_CLIP] * 2 + [missing] * 8)[0]["w"]
    one_clients_part = step.mean() * SIZE**0.5 / 2
    assert step.std() / one_clients_part == pytest.approx(0.01, rel=0.05)
    assert strategy.num_sampled_clients == 10


@pytest.mark.parametrize("value", [0.0, np.nan, 1e30])
def test_the_noise_does_not_depend_on_what_an_update_holds(api, value):
    clients = [AT_THE_CLIP] * 3 + [Client({"w": np.full(SIZE, value)})]
    result, _ = api.run(api.wrap(private(api, 4, noise=1.0)), ZEROS, clients)
    assert result["w"].std() == pytest.approx(1 / 4, rel=0.03)


def test_counters_keep_their_value_and_variances_stay_positive():
    model = {"w": np.ones(1), "bn.running_var": np.full(64, 0.05), "count": np.array(3)}
    clients = [Client(model | {"w": np.full(1, 1.1), "count": np.array(53)})] * 4
    quiet, _ = MESSAGE.run(MESSAGE.wrap(private(MESSAGE, 4, noise=0.0)), model, clients)
    assert (quiet["w"], quiet["count"]) == (pytest.approx(1.1), 3)
    noisy, _ = MESSAGE.run(MESSAGE.wrap(private(MESSAGE, 4, noise=1.0)), model, clients)
    assert 0 < noisy["bn.running_var"].min() < 1e-3 < noisy["bn.running_var"].max()


def test_a_users_strategy_inside_the_privacy_wrapper_gets_the_same_care():
    class Saving(MESSAGE.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    clients = [AT_THE_CLIP, Client(ZEROS), Client({"w": np.full(SIZE, np.nan)})]
    result, _ = MESSAGE.run(MESSAGE.wrap(private(MESSAGE, 3, 0.0, Saving())), ZEROS, clients)
    np.testing.assert_allclose(result["w"], AT_THE_CLIP.model["w"] / 3)


def test_the_accountant_books_just_the_rounds_that_release_a_model():
    books, model = accountant(), small_model()
    discards_high = DriftController(
        lambda signal, _: Decision(discard=signal.drift > 1), allow_dp=True
    )
    strategy = MESSAGE.wrap(private(MESSAGE, 4, 1.0, accountant=books), controller=discards_high)

    def released(step=0.1, weights=(1, 1, 1, 1), **change):
        clients = trained(model, 4, step=step)
        clients = [Client(c.model, w, **change) for c, w in zip(clients, weights, strict=True)]
        # Flower refuses a round number whose booking is still open.
        return MESSAGE.run(strategy, model, clients, number=1)[0] is not None

    assert [released(step=9), released(silent=True), released(weights=[0] * 4)] == [False] * 3
    books.compose.assert_not_called()
    assert released()
    assert released(weights=(1, 1, 1, 7))
    assert books.compose.call_count == 2


def test_a_controller_sees_only_the_noised_models_unless_it_is_allowed_more(api):
    def drift_seen(**options):
        seen = []
        controller = DriftController(lambda signal, last: seen.append(signal) or last, **options)
        clients = [Client({"w": np.full(1, 50.0)}, 1, {"loss": 3.0})] * 2
        api.run(
            api.wrap(private(api, 2, 0.0), controller=controller), {"w": np.full(1, 10.0)}, clients
        )
        return {(round(signal.drift, 6), signal.loss) for signal in seen}

    assert drift_seen() == {(0.1, None)}
    assert drift_seen(allow_dp=True) == {(4.0, 3.0)}
