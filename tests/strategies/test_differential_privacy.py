"""Around Flower's DP wrappers, nothing skips the noise, and the noise tells of no update."""

import math
from statistics import NormalDist
from unittest.mock import Mock

import numpy as np
import pytest
from flwr import serverapp
from flwr.client.mod import adaptiveclipping_mod

from tests.strategies.harness import APIS, Client, small_model, trained
from tests.strategies.loops import Grid, PowerCut, descents, fit_app, make, run, run_workflow
from tests.strategies.test_live import START, store_of
from tests.strategies.test_restart import cut_at
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import Decision
from unbitrium_flwr.results import files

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


@pytest.mark.parametrize("shape", [(), (1,)])
def test_counters_keep_their_value_and_variances_stay_positive(shape):
    try:
        MESSAGE.run(private(MESSAGE, 1), {"w": np.ones(shape)}, [Client({"w": np.zeros(shape)})])
    except TypeError:
        pytest.skip("this Flower clips no model that holds a scalar")
    model = {"w": np.ones(1), "bn.running_var": np.full(64, 0.05), "count": np.full(shape, 3)}
    clients = [Client(model | {"w": np.full(1, 1.1), "count": np.full(shape, 53)})] * 4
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


def test_the_noise_covers_the_heaviest_client_where_flowers_does_not(api, warnings):
    def multiplier(strategy):
        clients = [Client(AT_THE_CLIP.model, 70)] + [Client({"w": np.full(SIZE, 1e-9)}, 10)] * 3
        step = api.run(strategy, ZEROS, clients)[0]["w"]
        return step.std() / (step.mean() * SIZE**0.5)

    assert multiplier(private(api, 4)) == pytest.approx(0.01 / 2.8, rel=0.05)
    assert multiplier(api.wrap(private(api, 4))) == pytest.approx(0.01, rel=0.05)
    assert "by a factor of 2.8" in warnings()[-1]


@pytest.mark.parametrize("side", ["Server", "Client"])
@pytest.mark.parametrize("first", [0.1, 10.0])
def test_adaptive_clipping_finds_the_median_whichever_way_flowers_goes(api, side, first):
    def final_norm(wrap):
        wrapper = getattr(api.flower, f"DifferentialPrivacy{side}SideAdaptiveClipping")
        strategy = wrap(wrapper(api.make(), 0.0, 4, initial_clipping_norm=first, clip_norm_lr=1.0))
        for number in range(1, 9):
            bits = {length: int(length > strategy.clipping_norm) for length in (0.5, 0.8, 1.2, 2)}
            clients = [
                Client({"w": np.full(1, n, float)}, 1, {"norm_bit": b}) for n, b in bits.items()
            ]
            api.run(strategy, {"w": np.zeros(1)}, clients, number)
        return strategy.clipping_norm

    assert 0.8 <= final_norm(api.wrap) <= 1.2
    ran_away = pytest.approx(first * np.exp(4 if first > 1 else -4))  # in older releases
    assert final_norm(lambda stock: stock) in (pytest.approx(final_norm(api.wrap)), ran_away)


def test_adaptive_clipping_noises_a_round_by_the_norm_that_clipped_it(api):
    wrapper = api.flower.DifferentialPrivacyServerSideAdaptiveClipping
    options = {"initial_clipping_norm": 0.5, "clip_norm_lr": 4.0, "clipped_count_stddev": 0.01}
    strategy = api.wrap(wrapper(api.make(), 0.002, 4, **options))
    step = api.run(strategy, ZEROS, [AT_THE_CLIP] * 4)[0]["w"]
    assert step.std() == pytest.approx(0.002 * 0.5 / 4, rel=0.04)
    assert strategy.clipping_norm == pytest.approx(0.5 * np.exp(2), rel=0.1)


def test_flowers_mod_sets_its_bit_for_an_update_that_it_clips():
    wrapper = FIT.flower.DifferentialPrivacyClientSideAdaptiveClipping
    strategy = FIT.wrap(wrapper(make(FIT, START), 0.0, 5, initial_clipping_norm=1e-3))
    run_workflow(strategy, Grid([fit_app(t, [adaptiveclipping_mod]) for t in descents()]), 1)
    assert strategy.clipping_norm == pytest.approx(1e-3 * np.exp(0.2 / 2))


def test_an_optimiser_inside_the_noise_is_no_secret(api, warnings):
    inner = api.make("FedAdam", ZEROS)
    api.wrap(private(api, 4, inner=inner))
    assert "no guarantee holds" in warnings()[0]
    with pytest.raises(ValueError, match="no guarantee holds"):
        api.wrap(private(api, 4, inner=inner), delta=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"drift_noise": 0},
        {"delta": 1.0},
        {"drift_clip": 1.0},
        {"drift_noise": 1.0, "exact_drift": True},
    ],
)
def test_privacy_options_that_make_no_sense_are_refused(api, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        api.wrap(private(api, 4), **options)
    with pytest.raises(ValueError, match="need a differential-privacy wrapper"):
        api.wrap(api.make(), drift_noise=1.0)


def epsilon(multipliers, delta=1e-5):
    """Bounds for composed Gaussian releases: the exact value, and Mironov's from Rényi's."""
    mu = math.sqrt(sum(z**-2 for z in multipliers))
    cdf, low, high = NormalDist().cdf, 0.0, 100.0
    for _ in range(50):  # Balle and Wang (2018), theorem 8
        e = (low + high) / 2
        too_small = cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) > delta
        low, high = (e, high) if too_small else (low, e)
    return high, mu * mu / 2 + mu * math.sqrt(2 * math.log(1 / delta))


def assert_epsilon(reported, multipliers, exact=True):
    # Canonne, Kamath and Steinke (2020), proposition 12, at the best order.
    orders, rho = np.linspace(1.1, 200, 20_000), sum(z**-2 for z in multipliers) / 2
    bounds = rho * orders + np.log1p(-1 / orders) - np.log(1e-5 * orders) / (orders - 1)
    assert reported == pytest.approx(bounds.min(), rel=2e-3)
    assert not exact or epsilon(multipliers)[0] < reported < epsilon(multipliers)[1]


def real_accountant(**options):
    pytest.importorskip("dp_accounting")
    if not hasattr(serverapp, "PrivacyConfig"):
        pytest.skip("this Flower has no accountant")
    relation = serverapp.NeighboringRelation.ADD_OR_REMOVE_ONE
    method = serverapp.SamplingMethod.NO_AMPLIFICATION
    return serverapp.RdpAccountant(serverapp.PrivacyConfig(1e-5, 5, relation, method, **options))


def test_noised_drift_is_the_clipped_mean_with_the_stated_noise(monkeypatch):
    pytest.importorskip("dp_accounting")
    monkeypatch.setattr(np.random, "default_rng", lambda rng=np.random.default_rng(0): rng)  # noqa: B008
    wrapper = FIT.flower.DifferentialPrivacyClientSideFixedClipping(FIT.make(), 1.0, 1.0, 5)
    strategy = FIT.wrap(wrapper, drift_noise=0.1, drift_clip=4.0, early_stopping=False)
    clients = [Client({"w": np.full(1, 10.0 + drift)}) for drift in (0.5, 1, 2, 2.5, 1e6)]
    rounds = [FIT.run(strategy, {"w": np.full(1, 10.0)}, clients)[1] for _ in range(300)]
    means, shares = ([r[key] for r in rounds] for key in ("drift-mean", "drift-clipped-share"))
    # One client moves three sums by at most 1 each, in units of the bound.
    noise = 0.1 * math.sqrt(3) / 5
    assert (np.mean(means), np.mean(shares)) == pytest.approx((2, 0.2), rel=0.03)
    assert (np.std(means), np.std(shares)) == pytest.approx((4 * noise, noise), rel=0.1)
    assert rounds[0]["drift-noise"] == pytest.approx(4 * noise)
    assert not any("max" in key or "dissimilarity" in key for key in rounds[0])


@pytest.mark.parametrize("books", ["Flower's", "ours", "adaptive"])
def test_drift_is_paid_from_the_models_budget_and_auto_is_free(books):
    pytest.importorskip("dp_accounting")
    options = {"accountant": real_accountant()} if books == "Flower's" else {}
    inner = private(MESSAGE, 5, 4.0, **options)
    if books == "adaptive":
        wrapper = MESSAGE.flower.DifferentialPrivacyServerSideAdaptiveClipping
        inner = wrapper(MESSAGE.make(), 4.0, 5, clipped_count_stddev=3.0)
    strategy = MESSAGE.wrap(inner, drift_noise=6.0, controller=DriftController.auto())
    _, result = run(MESSAGE, strategy, START, equal(descents()), 3)
    for number, metrics in result.train_metrics_clientapp.items():
        assert_epsilon(metrics["privacy-epsilon"], [4.0, 6.0] * number)
    if options:
        assert inner.privacy_spent().epsilon == metrics["privacy-epsilon"]


def equal(trainers):
    return [lambda *sent, train=train: (train(*sent)[0], 1) for train in trainers]


def test_the_budget_stays_spent_through_rollbacks_and_restarts(api, tmp_path):
    pytest.importorskip("dp_accounting")
    noises = []

    def attempt(**cut):
        np.random.seed(0)  # noqa: NPY002 - as many apps do
        options = {"accountant": real_accountant()} if api is MESSAGE else {}
        inner = private(api, 5, 4.0, make(api, START), **options)
        # It sees a round only once its noised model is there, and throws each away.
        policy = lambda signal, last: noises.append(signal.drift) or Decision(discard=True)  # noqa: E731
        settings = {"controller": DriftController(policy), "delta": None if options else 1e-5}
        run(api, api.wrap(inner, out=tmp_path, **settings), START, equal(descents()), 2, **cut)

    with pytest.raises(PowerCut):
        attempt(before=cut_at(7))  # while the first model is evaluated
    attempt()
    rows = store_of(tmp_path).rounds()[1:]
    assert rows[0]["control-discarded"] == 1 and len(set(noises)) == 2
    for row in rows:
        assert_epsilon(row["privacy-epsilon"], [4.0] * row["round"])


def test_a_round_that_cannot_be_stored_releases_nothing(api, tmp_path, monkeypatch, caplog):
    pytest.importorskip("dp_accounting")
    caplog.set_level("INFO", logger="flwr")
    strategy = api.wrap(private(api, 4, 1.0), drift_noise=1.0, out=tmp_path)
    api.run(strategy, ZEROS, [AT_THE_CLIP] * 4)
    monkeypatch.setattr(files, "write_records", Mock(side_effect=OSError("the disk is full")))
    with pytest.raises(OSError, match="full"):
        api.run(strategy, ZEROS, [AT_THE_CLIP] * 4, 2)
    assert "Round 1, with noise" in caplog.text and "Round 2" not in caplog.text


def test_a_budget_that_runs_out_leaves_the_model_in_the_folder(tmp_path, warnings):
    def attempt():
        inner = private(MESSAGE, 5, 4.0, accountant=real_accountant(max_epsilon=1.9))
        strategy = MESSAGE.wrap(inner, drift_noise=4.0, out=tmp_path)
        with pytest.raises(serverapp.exception.PrivacyBudgetExhausted):
            run(MESSAGE, strategy, START, equal(descents()), 9)
        assert_epsilon(inner.privacy_spent().epsilon, [4.0] * 3)

    attempt()
    attempt()
    store = store_of(tmp_path)
    assert ["drift-mean" in row for row in store.rounds()] == [False, True, False]
    assert store.outcome()["reason"] == "the privacy budget is spent" and store.model_file.exists()
    assert "would exceed max_epsilon" in warnings()[0]


@pytest.mark.parametrize(("noise", "share"), [(0.0, 0.0), (4 / SIZE**0.5, 0.5), (1.0, 1.0)])
def test_auto_trades_momentum_for_a_longer_average_as_the_noise_takes_over(api, noise, share):
    """Every client steps a length of 1 along one straight path, and so does their mean."""
    strategy = api.wrap(private(api, 4, noise), controller=DriftController.auto())
    model, ahead = {"w": np.full(SIZE, 100.0)}, Client({"w": np.full(SIZE, 1e6)})
    for number in range(1, 12):
        model, metrics = api.run(strategy, model, [ahead] * 4, number)
    window = metrics["control-averaging"] / (1 - metrics["control-averaging"])
    assert metrics["control-momentum"] == pytest.approx(10 / 12 * (1 - share), abs=0.04)
    assert window == pytest.approx(share * 10 / 10, abs=0.1)
