"""How an algorithm changes local training. A server imports this file without torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from unbitrium_flwr.training.local.loop import Batch, Client


class ClientRule:
    """The client's part of an algorithm: override the steps that it changes.

    A rule is made anew for each client and round, so what must last goes into `client.keep`.
    Autograd is on only in `loss`.
    """

    def begin(self, client: Client) -> None:
        """Prepare the round. The model holds the server's weights."""

    def loss(self, client: Client, batch: Batch) -> Tensor:
        """Return what to minimise, as a rule `batch.loss` plus a term."""
        return batch.loss

    def after_backward(self, client: Client, batch: Batch) -> None:
        """Change the loss's gradients, as by clipping, before any term is added to them."""

    def before_step(self, client: Client) -> None:
        """Add terms to the gradients."""

    def after_step(self, client: Client) -> None:
        """Change the weights that the optimiser has moved."""

    def end(self, client: Client) -> None:
        """Keep state, and add to the reply."""
