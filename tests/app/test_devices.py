"""The CUDA tests run only where there is a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.in_process import results, run_app, series, serve
from unbitrium_flwr.algorithms import TITLES, ClientRule
from unbitrium_flwr.algorithms.parts import Algorithm
from unbitrium_flwr.app import client_app
from unbitrium_flwr.app.worker import workplace
from unbitrium_flwr.app.worker.devices import choose_device
from unbitrium_flwr.app.worker.workplace import forget_models
from unbitrium_flwr.results.manifest import Manifest

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHORT = {"num_clients": 4, "num_server_rounds": 3, "local_epochs": 1, "batch_size": 64, "lr": 0.02}


def test_a_worker_leaves_a_gpu_alone_that_ray_did_not_assign(monkeypatch):
    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1.0})
    ray = SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device.__wrapped__("auto", True).type == "cpu"
    with pytest.raises(ValueError, match="client-resources-num-gpus"):
        choose_device.__wrapped__("cuda", True)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="has an Apple GPU")
def test_a_missing_device_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="no Apple GPU"):
        run_app(tmp_path, device="mps", **SHORT)


class Elsewhere(TorchDispatchMode):
    """Makes torch's device without values as strict as a GPU. What is read from it is 1."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if function is aten._local_scalar_dense.default:
                return 1
            if function is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            may_mix = function in (aten.copy_.default, aten.index.Tensor)
            assert may_mix or all(t.is_meta or not t.ndim for t in tensors), "two devices"
        return function(*args, **kwargs)


class Stray(ClientRule):
    def before_step(self, client):
        client.add_to_gradients({name: torch.ones(w.shape) for name, w in client.weights.items()})


def run_elsewhere(out, monkeypatch, **settings):
    def app(message, context):
        with Elsewhere():
            return client_app.app(message, context)

    monkeypatch.setattr(workplace, "choose_device", lambda *_: torch.device("meta"))
    tiny = {"num-clients": 2, "client-sizes": 8, "num-server-rounds": 2, "fraction-train": 1.0}
    serve({**tiny, "local-epochs": 1, "eval-every": 9, "out": str(out), **settings}, app=app)
    return Manifest.read(out).runs[0].store(out)


@pytest.mark.parametrize(
    "settings",
    [
        *({"strategy": name} for name in TITLES if Algorithm.named(name).rules),
        {"strategy": "fedprox", "augment": "crop, flip", "validation": 0.2, "momentum": 0.5},
        {"task": "regression", "optimizer": "adamw"},
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_no_tensor_stays_behind_on_the_cpu(tmp_path, monkeypatch, settings):
    assert series(run_elsewhere(tmp_path, monkeypatch, **settings), "local-steps") == [2, 2]


def test_a_tensor_that_stays_behind_would_be_noticed(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="two devices"):
        run_elsewhere(tmp_path, monkeypatch, client=f"{__name__}:Stray")


@needs_gpu
@pytest.mark.parametrize("strategy", TITLES)
def test_each_algorithm_gives_the_cpus_model_on_a_gpu(tmp_path, strategy):
    config = SHORT | {"strategy": strategy, "augment": "crop, flip", "validation": 0.1}
    cpu, gpu = (
        load_file(run_app(tmp_path / device, device=device, **config).model_file)
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu, cpu, atol=1e-3, rtol=0)


def with_dropout(shape, classes):
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.Dropout(), nn.Flatten(), nn.LazyLinear(classes))


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["lenet", "resnet18", f"{__name__}:with_dropout"])
def test_a_gpu_repeats_and_resumes_bit_for_bit(tmp_path, model, precision):
    config = SHORT | {"device": "cuda", "model": model, "precision": precision}
    config |= {"strategy": "scaffold"}
    whole = run_app(tmp_path / "whole", nodes=1, **config)
    forget_models()
    run_app(tmp_path / "parts", nodes=2, **config | {"num_server_rounds": 1})
    assert results(run_app(tmp_path / "parts", nodes=3, **config)) == results(whole)


def unrepeatable(shape, classes):
    layers = [nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    return nn.Sequential(*layers, nn.LazyLinear(classes))


@needs_gpu
def test_an_operation_that_does_not_repeat_is_refused_unless_allowed(tmp_path):
    config = SHORT | {"device": "cuda", "model": f"{__name__}:unrepeatable"}
    choose_device.cache_clear()
    with pytest.raises(RuntimeError, match=r"adaptive_avg_pool2d.*deterministic = false"):
        run_app(tmp_path / "refused", **config)
    assert run_app(tmp_path / "allowed", deterministic=False, **config).is_finished()
    choose_device.cache_clear()
