"""Show a round to the steps in `control`, and carry out and tell what they decide."""

from unbitrium_flwr.strategies.steering.dry_run import DryRun
from unbitrium_flwr.strategies.steering.steering import Round, Steering

__all__ = ["DryRun", "Round", "Steering"]
