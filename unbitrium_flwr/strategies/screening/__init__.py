"""The only place that rejects a reply."""

from unbitrium_flwr.strategies.screening.reply import Model, Reply, SentModel
from unbitrium_flwr.strategies.screening.screen import Screened, screen_evaluation, screen_training

__all__ = ["Model", "Reply", "Screened", "SentModel", "screen_evaluation", "screen_training"]
