"""FedAdagrad (Reddi et al., ICLR 2021): the server takes the mean update as Adagrad's gradient."""

from flwr.serverapp.strategy import FedAdagrad

from unbitrium_flwr.algorithms.ranges import within


def Server(eta: float = 0.01, tau: float = 1e-3) -> FedAdagrad:
    return FedAdagrad(eta=within("eta", eta, zero=False), tau=within("tau", tau, zero=False))
