"""A stored run holds only the options that its user named, so their defaults must stay.

To change one, give stored runs its old value in `results/migrations.py`.
"""

from unbitrium_flwr._signature import signature
from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.algorithms.parts import Algorithm

ADAPTIVE = {"eta": 0.01, "beta_1": 0.9, "beta_2": 0.99, "tau": 0.001}
STORED = {
    "scaffold": {"server_lr": 1},
    "fedavgm": {"server_momentum": 0.9, "server_learning_rate": 1},
    "fedadam": ADAPTIVE,
    "fedyogi": ADAPTIVE,
    "fedadagrad": {"eta": 0.01, "tau": 0.001},
    "feddyn": {"alpha": 0.01},
    "fedacg": {"server_momentum": 0.85, "beta": 0.01},
    "moon": {"mu": 1, "temperature": 0.5},
    "fedsam": {"rho": 0.05},
    "fedlc": {"tau": 1},
}


def test_stored_runs_resume_with_the_options_that_they_began_with():
    for name in TITLES:
        algorithm = Algorithm.named(name)
        defaults = {
            option: parameter.default
            for part in (algorithm.server, *algorithm.rules)
            for option, parameter in signature(part).parameters.items()
            if parameter.default is not parameter.empty
        }
        assert defaults == STORED.get(name, {}), name
