"""FedProx (Li et al., MLSys 2020): clients add mu/2 * ||w - w_global||^2 to their loss.

The local loop adds that term whenever the server sends a mu, as a controller may with any
algorithm. So there is no rule here.
"""

from flwr.serverapp.strategy import FedProx


def Server(proximal_mu: float) -> FedProx:
    return FedProx(proximal_mu=proximal_mu)
