"""FedAdam (Reddi et al., ICLR 2021): the server takes the mean update as Adam's gradient."""

from flwr.serverapp.strategy import FedAdam

from unbitrium_flwr.algorithms.ranges import within


def Server(
    eta: float = 0.01, beta_1: float = 0.9, beta_2: float = 0.99, tau: float = 1e-3
) -> FedAdam:
    return FedAdam(
        eta=within("eta", eta, zero=False),
        beta_1=within("beta-1", beta_1, below=1),
        beta_2=within("beta-2", beta_2, below=1),
        tau=within("tau", tau, zero=False),
    )
