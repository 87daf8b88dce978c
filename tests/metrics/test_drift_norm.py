import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.common import ndarrays_to_parameters
from hypothesis import given, settings
from hypothesis import strategies as st

from unbitrium_flwr.metrics import ClientDriftNorm

absolute, relative = ClientDriftNorm().compute, ClientDriftNorm(normalize=True).compute
BASE = {"w": np.array([[6.0]], np.float32), "b": np.array([8.0], np.float32)}
CLIENT = {"w": np.array([[9.0]], np.float32), "b": np.array([12.0], np.float32)}
FORMS = {
    "mapping": dict,
    "list": lambda model: list(model.values()),
    "nested lists": lambda model: {name: array.tolist() for name, array in model.items()},
    "record": lambda model: ArrayRecord({name: Array(array) for name, array in model.items()}),
    "parameters": lambda model: ndarrays_to_parameters(list(model.values())),
    "vector": lambda model: np.concatenate(list(model.values()), axis=None),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_drift(form):
    assert absolute(form(CLIENT), form(BASE)) == 5
    assert relative(form(CLIENT), form(BASE)) == 0.5
    assert relative(form(BASE), form(BASE)) == 0


def test_arrays_are_paired_by_name():
    assert absolute(dict(reversed(CLIENT.items())), FORMS["record"](BASE)) == 5


@pytest.mark.parametrize(
    ("client", "message"),
    [
        ({"w": CLIENT["w"]}, "'b' is missing from the client"),
        (CLIENT | {"x": np.ones(1)}, "'x' is missing from the global"),
        (CLIENT | {"w": np.ones(1)}, r"'w' is float64 of shape \(1,\)"),
        (CLIENT | {"b": np.array([np.nan])}, "'b' holds NaN"),
        (CLIENT | {"b": np.array([np.inf])}, "'b' holds NaN or infinite"),
        (CLIENT | {"b": "text"}, "Cannot read 'b'"),
        (CLIENT | {"b": b"junk"}, "Cannot read 'b'"),
    ],
)
def test_a_mismatch_names_the_key(client, message):
    with pytest.raises(ValueError, match=message):
        absolute(client, BASE)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="NoneType"):
        absolute(None, BASE)
    with pytest.raises(ValueError, match="no trained"):
        absolute({}, {})


def test_a_zero_global_model_gives_the_absolute_drift():
    assert relative([np.array([3.0, 4.0])], [np.zeros(2, int)]) == 5


def test_statistics_and_integers_are_left_out_unless_included():
    names = ("bn.running_var", "bn/moving_mean:0", "bn.num_batches_tracked")
    base = BASE | {name: np.zeros(1) for name in names} | {"steps": np.array(0)}
    client = CLIENT | {name: np.full(1, 7.0) for name in names} | {"steps": np.array(12)}
    assert absolute(client, base) == 5
    assert ClientDriftNorm(include="steps").compute(client, base) == 13
    assert ClientDriftNorm(exclude=["w"]).compute(client, base) == 4
    assert ClientDriftNorm(exclude="*", include="*_var").compute(client, base) == 7


@pytest.mark.parametrize("values", [(0, 1, 0, 1, 0), (1, 1, 1, 1)], ids=["LayerNorm", "RMSNorm"])
def test_other_norm_layers_in_a_list_are_not_taken_for_batchnorm(values):
    base = [np.full(4, float(value)) for value in values]
    assert absolute([array + 0.5 for array in base], base) == pytest.approx(len(values) ** 0.5)


def test_only_weights_that_are_tied_count_once():
    zeros, ones = np.zeros(4), np.ones(4)
    assert absolute([ones, ones], [zeros, zeros.copy()]) == 2
    assert absolute([ones, ones * 0], [zeros, zeros]) == 2
    assert absolute([ones * 0, ones], [zeros, zeros]) == 2
    assert absolute([ones, ones.copy()], [zeros, zeros.copy()]) == pytest.approx(8**0.5)


@pytest.mark.parametrize(
    ("dtype", "value"), [("f2", 1.0), ("f4", 1e30), ("f4", 1e-30), ("f8", 1e200), ("c8", 3 + 4j)]
)
def test_no_overflow_or_underflow(dtype, value):
    client, base = np.full(100_000, value, dtype), np.zeros(100_000, dtype)
    assert absolute(client, base) / abs(value) == pytest.approx(316.227766, rel=1e-5)
    assert relative(base, client) == pytest.approx(1)


def test_a_model_large_enough_for_threads():
    base = np.ones(9_000_000, np.float32)
    assert (absolute(base * 3, base), relative(base * 3, base)) == pytest.approx((6000, 2))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shape=st.sampled_from([(), (0, 2), (5,), (8193,), (7, 3, 5), (401, 353)]),
    dtypes=st.tuples(*[st.sampled_from(["f2", "f4", ">f4", "f8"])] * 3),
    orders=st.tuples(*[st.sampled_from("CF")] * 3),
    seed=st.integers(0, 99),
)
def test_it_is_the_euclidean_metric(shape, dtypes, orders, seed):
    rng = np.random.default_rng(seed)
    a, b, c = (
        np.asarray(rng.normal(size=shape), dtype, order)
        for dtype, order in zip(dtypes, orders, strict=True)
    )
    expected = np.sqrt(((a.astype(float) - b.astype(float)) ** 2).sum())
    assert absolute(a, b) == pytest.approx(expected, rel=1e-6)
    assert absolute(a, b) == pytest.approx(absolute(b, a), rel=1e-6)
    assert absolute(a, b) <= (absolute(a, c) + absolute(c, b)) * (1 + 1e-6)
