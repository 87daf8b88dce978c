import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.in_process import results, run_app, series
from unbitrium_flwr.app import checks
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.app.worker.workplace import forget_models

TINY = {"num_clients": 4, "num_server_rounds": 2, "batch_size": 128, "local_epochs": 1}


def own(name):
    return f"{__name__}:{name}"


class Remembering(nn.Module):
    """All of its state but the head lies outside its state dict."""

    def __init__(self, shape, classes):
        super().__init__()
        self.register_buffer("projection", torch.randn(64, 16), persistent=False)
        self.register_buffer("mean", torch.zeros(16), persistent=False)
        self.shift, self.calls, self.history = random.random(), 0, [np.random.normal()]  # noqa: NPY002
        self.head = nn.Linear(16, classes)

    def forward(self, images):
        self.calls += 1
        self.history.append(self.history[-1] / 2)
        hidden = images.flatten(1) @ self.projection
        self.mean.lerp_(hidden.mean(0), 0.1)
        hidden = hidden - self.mean + self.shift + self.history[-1] + 1 / self.calls
        return self.head(nn.functional.dropout(hidden, 0.1))


def jitter(images):
    return images * random.uniform(0.5, 1.5) + np.random.normal(0, 0.1) + torch.rand(1)  # noqa: NPY002


def test_results_depend_neither_on_the_worker_nor_on_what_it_did_before(tmp_path):
    config = TINY | {"model": own("Remembering"), "augment": f"crop, flip, {own('jitter')}"}
    run_app(tmp_path / "before", seed=1, **config)
    warm = run_app(tmp_path / "warm", nodes=1, **config)
    forget_models()
    twin = run_app(tmp_path / "new", nodes=3, strategy="fedprox", proximal_mu=0.0, **config)
    assert results(warm) == results(twin)
    assert results(run_app(tmp_path / "plain", **config | {"augment": ""}))[1] != results(warm)[1]


def adapted(shape, classes):
    pretrained, seeded = nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 8)
    nn.init.eye_(pretrained.weight), nn.init.zeros_(pretrained.bias)
    norm = nn.BatchNorm1d(64).requires_grad_(False).eval()
    norm.running_mean.fill_(0.3)
    tied = nn.Linear(8, 8)
    layers = [pretrained, norm, seeded.requires_grad_(False), tied, tied, nn.LazyLinear(classes)]
    return nn.Sequential(nn.Flatten(), *layers)


def test_only_what_trains_travels_and_the_stored_model_is_enough(tmp_path):
    store = run_app(tmp_path, model=own("adapted"), strategy="fedadam", **TINY)
    assert list(store.checkpoint()["model"]) == ["4.weight", "4.bias", "6.weight", "6.bias"]
    stored, model = load_file(store.model_file), adapted(None, 10)
    assert (stored["2.running_mean"] == 0.3).all()
    missing = model.load_state_dict(stored, strict=False).missing_keys
    assert missing == ["1.weight", "1.bias", "2.weight", "2.bias"]

    from unbitrium_flwr.training.data import load_dataset

    data = load_dataset("digits")
    outputs = model.eval()(torch.tensor(data.test_inputs))
    loss = nn.functional.cross_entropy(outputs, torch.tensor(data.test_labels))
    assert series(store, "loss")[-1] == pytest.approx(loss.item(), rel=1e-5)


def normed(shape, classes):
    pretrained = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 8)).eval()
    return nn.Sequential(nn.Flatten(), pretrained, nn.BatchNorm1d(8).eval(), nn.Linear(8, classes))


def test_a_norm_that_alone_is_in_eval_mode_keeps_its_statistics_and_trains(tmp_path):
    stored = load_file(run_app(tmp_path, model=own("normed"), **TINY).model_file)
    assert not stored["2.running_mean"].any() and stored["2.bias"].all()
    assert stored["1.0.running_mean"].any()


ANNOTATED = """
from typing import TYPE_CHECKING
from torch import nn
from unbitrium_flwr.algorithms import ClientRule
if TYPE_CHECKING:
    from torch import Tensor

class Rule(ClientRule):
    def __init__(self, scale: Tensor | float = 1.0):
        pass

class Net(nn.Embedding):
    def __init__(self, shape, classes):
        super().__init__(4, classes)
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return super().forward(ids)[:, 0]

def rows(labels: Tensor, outputs: Tensor):
    return len(outputs)
"""


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    (tmp_path / "annotated.py").write_text(ANNOTATED)
    parts = {"client": "annotated:Rule", "model": "annotated:Net", "metrics": "annotated:rows"}
    config = TINY | parts | {"dataset": own("masked_words"), "code_dir": str(tmp_path)}
    assert series(run_app(tmp_path / "out", **config), "rows") == [100] * 3


def words(data_dir):
    ids = np.random.default_rng(0).integers(4, size=(400, 3), dtype=np.uint16)
    return (ids[:300], ids[:300, 0]), (ids[300:], ids[300:, 0])


def masked_words(data_dir):
    return [({"ids": ids, "mask": np.ones(ids.shape, int)}, labels) for ids, labels in words(None)]


class Words(nn.Embedding):
    def __init__(self, shape, classes):
        super().__init__(4, classes)

    def forward(self, ids, mask=1):
        return super().forward(ids * mask)[:, 0]


class Bundled(Words):
    def forward(self, batch):
        return super().forward(**batch)


@pytest.mark.parametrize(
    ("dataset", "model"),
    [("words", "Words"), ("masked_words", "Words"), ("masked_words", "Bundled")],
)
def test_inputs_may_be_token_ids_or_dicts(tmp_path, dataset, model):
    config = TINY | {"dataset": own(dataset), "model": own(model), "fraction_train": 1.0}
    assert series(run_app(tmp_path, lr=30.0, **config), "accuracy")[-1] == 1


def test_integer_features_reach_other_models_as_floats(tmp_path):
    store = run_app(tmp_path, dataset=own("words"), model=own("dense"), **TINY)
    assert series(store, "loss")[-1] < series(store, "loss")[0]


def dense(shape, classes):
    return nn.Linear(3, classes)


def too_few(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes - 1))


class Misshapen(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(5, classes)

    def forward(self, images):
        return images @ self.weight.T


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": own("Misshapen")}, "in forward: return images @ self.weight.T"),
        ({"model": own("too_few")}, "Target 9 is out of bounds"),
        ({"model": own("words")}, "takes 1 positional argument"),
        ({"strategy": own("dense")}, "missing a required argument: 'shape'"),
        ({"strategy": "fedadam", "options": {"etta": 1}}, "unknown 'etta'.*Did you mean 'eta'"),
        ({"strategy": "fedavgm", "options": {"server-momentum": 1}}, "below 1, got 1"),
        ({"strategy": "moon", "options": {"mu": "big"}}, "mu must be a number"),
        ({"strategy": "moon", "model": "logistic"}, "moon needs a model that learns features"),
        ({"strategy": "fednova", "optimizer": "adam"}, "counts steps of SGD"),
        ({"strategy": "flwr.server.strategy:FedAvg"}, "must make a flwr.serverapp.strategy"),
        ({"strategy": "flwr.serverapp.strategy:Krum", "options": {"fraction-train": 1}}, "samples"),
        ({"client": "builtins:object"}, "must be a ClientRule or a ClientApp"),
        ({"task": "builtins:object"}, "must be a unbitrium_flwr.training.Task"),
        ({"task": "regression", "metrics": ["auc"]}, "auc needs classes"),
        ({"dataset": own("words"), "augment": ["flip"]}, "flip needs images"),
        ({"dataset": own("masked_words")}, "needs a model of your own"),
        ({"validation": 0.5, "client-sizes": 1}, "leaves no validation rows"),
    ],
)
def test_mistakes_show_before_anything_starts(settings, cause):
    before = random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(ValueError, match=cause):
        checks.check_run(RunSettings.parse({"num-clients": 4} | settings), Host())
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_workers_error_shows_the_users_line(tmp_path):
    line = Misshapen.forward.__code__.co_firstlineno + 1
    with pytest.raises(
        RuntimeError, match=re.escape(f"test_own_models.py, line {line}, in forward")
    ):
        run_app(tmp_path, model=own("Misshapen"), **TINY)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_on_a_processor_without_it_is_pointed_out(monkeypatch, caplog, native):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native, "avx2": True}
    )
    checks._warn_of_slow_bfloat16.cache_clear()
    checks.check_options(RunSettings.parse({"precision": "bfloat16"}), Host(device="cpu"))
    assert ("lacks bfloat16" in caplog.text) != native


def test_bfloat16_trains_nearly_the_same_float32_weights(tmp_path):
    full, half = (
        load_file(run_app(tmp_path / name, model="lenet", precision=name, **TINY).model_file)
        for name in ("float32", "bfloat16")
    )
    torch.testing.assert_close(half, full, atol=1e-3, rtol=0)
    assert not torch.equal(half["conv1.weight"], full["conv1.weight"])
