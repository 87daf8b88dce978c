"""Drift of real torch models, through the metric and through both strategies."""

import copy

import pytest
from flwr.app import ArrayRecord

from tests.strategies.harness import APIS, Client
from unbitrium_flwr.metrics import ClientDriftNorm

torch = pytest.importorskip("torch")
nn = torch.nn
absolute = ClientDriftNorm().compute


def distance(client, base):
    pairs = zip(client.parameters(), base.parameters(), strict=True)
    return sum(((a.double() - b.double()) ** 2).sum().item() for a, b in pairs) ** 0.5


def nudged(model):
    client = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in client.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return client


@pytest.fixture(scope="module")
def batchnorm_nets():
    torch.manual_seed(0)
    base = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)),
        *(nn.Flatten(), nn.Linear(16, 3), nn.LayerNorm(3)),
    )
    client = copy.deepcopy(base)
    for _ in range(50):
        client.zero_grad()
        logits = client(3 + torch.randn(8, 1, 4, 4))
        nn.functional.cross_entropy(logits, torch.randint(3, (8,))).backward()
        for parameter in client.parameters():
            parameter.data -= 0.01 * parameter.grad
    return client, base


@pytest.mark.parametrize(
    "form",
    [
        lambda net: net,
        lambda net: net.state_dict(),
        lambda net: net.parameters(),
        lambda net: ArrayRecord(net.state_dict()),
        lambda net: [tensor.numpy() for tensor in net.state_dict().values()],
        lambda net: copy.deepcopy(net).to(memory_format=torch.channels_last),
    ],
)
def test_a_batchnorm_net_counts_its_trained_parameters(batchnorm_nets, form):
    client, base = batchnorm_nets
    assert absolute(form(client), form(base)) == pytest.approx(distance(client, base))


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
def test_the_strategies_get_a_batchnorm_net_right_unaided(batchnorm_nets, api):
    client, base = ({k: v.numpy() for k, v in n.state_dict().items()} for n in batchnorm_nets)
    result, metrics = api.run(api.wrap(api.make()), base, [Client(client)] * 10)
    assert metrics["drift-mean"] == pytest.approx(distance(*batchnorm_nets))
    assert result["1.num_batches_tracked"] == 50


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_precisions_and_devices(dtype, device):
    base = nn.Linear(30, 20).to(device, dtype)
    client = nudged(base)
    assert absolute(client.state_dict(), base) == pytest.approx(distance(client, base))


def test_tied_weights_count_once_and_buffers_not_at_all():
    base = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    base[1].weight = base[0].weight
    client = nudged(base)
    expected = pytest.approx(distance(client, base))
    assert absolute(client.state_dict(), ArrayRecord(base.state_dict())) == expected
    base.register_buffer("average", torch.zeros(3))
    client.register_buffer("average", torch.ones(3))
    assert absolute(client, base.state_dict()) == expected
