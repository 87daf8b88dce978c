"""The checked options of a partition, and the steps from a mixture and labels to its rows."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation.draws import Assignment, draw_components, draw_shares
from unbitrium_flwr.partitioning.allocation.max_flow import Groups, Ints
from unbitrium_flwr.partitioning.allocation.partition import (
    NOTABLE_SHIFT,
    Partition,
    Rules,
    share_out,
)
from unbitrium_flwr.partitioning.allocation.sizes import SizeWish, check_sizes, draw_wish
from unbitrium_flwr.partitioning.checks import listing, suggestion, whole_number
from unbitrium_flwr.partitioning.labels import Labels
from unbitrium_flwr.partitioning.mixture import Mixture

MAX_CLIENTS = 10_000_000
MAX_CELLS = 500_000_000

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Request:
    """All that is settled before any label is seen."""

    assignments: Ints
    wish: SizeWish
    rules: Rules

    @classmethod
    def of(
        cls,
        weights: NDArray[np.float64],
        num_clients: int,
        seed: int,
        *,
        sizes: Any,
        min_size: int,
        use_all_rows: bool | Literal["auto"],
        replace: bool,
        assignment: Assignment,
        multinomial: bool,
        rare_below: float,
    ) -> Self:
        """Check the options of `MoDMSampler`, and draw the clients' components and sizes."""
        if whole_number("num_clients", num_clients, 1) > MAX_CLIENTS:
            raise ValueError(f"num_clients is {num_clients:,}; the limit is {MAX_CLIENTS:,}.")
        if assignment not in get_args(Assignment):
            hint = suggestion(str(assignment), get_args(Assignment))
            raise ValueError(f"Unknown assignment {assignment!r}. {hint}")
        if use_all_rows not in (True, False, "auto"):
            raise ValueError(f"use_all_rows must be True, False or 'auto', not {use_all_rows!r}.")
        if use_all_rows and use_all_rows != "auto" and replace:
            raise ValueError("use_all_rows and replace exclude each other. Turn one off.")
        if not 0 <= rare_below <= 1:
            raise ValueError(f"rare_below must be from 0 to 1, not {rare_below!r}.")
        seed, min_size = whole_number("seed", seed, 0), whole_number("min_size", min_size, 1)
        assignments = draw_components(weights, num_clients, assignment, seed)
        size_rule = check_sizes(sizes, num_clients, len(weights), min_size)
        wish = draw_wish(size_rule, assignments, len(weights), min_size, seed)
        if use_all_rows != "auto":
            use_all_rows = bool(use_all_rows)
        elif replace or np.isfinite(wish.top):
            use_all_rows = False
        rules = Rules(seed, use_all_rows, bool(replace), bool(multinomial), float(rare_below))
        return cls(assignments, wish, rules)

    def draw(self, mixture: Mixture, labels: Labels) -> Partition:
        """Give the clients rows in shares drawn from the mixture."""
        alphas = self._alphas(mixture, labels)
        shares = draw_shares(alphas, self.assignments, self.rules.seed)
        groups = Groups.from_alphas(alphas, self.assignments)
        partition = share_out(labels, shares, self.wish, groups, self.rules)
        # With every row in use, a preset moves only what its draws overshoot by chance.
        if not (self.rules.use_all_rows and mixture.recipe):
            _warn_of_moved_rows(partition, self.rules)
        return partition

    def like(self, training: Partition, mixture: Mixture, labels: Labels) -> Partition:
        """Give the clients rows of another split, in the shares of their training rows."""
        labels = labels.in_order_of(training.labels.names)
        groups = Groups.from_alphas(self._alphas(mixture, labels), self.assignments)
        sizes = training.counts.sum(axis=1, dtype=np.float64)
        wish = SizeWish(np.ones(len(sizes), np.int64), sizes)
        rules = dataclasses.replace(self.rules, use_all_rows=False, multinomial=False)
        partition = share_out(labels, training.shares(), wish, groups, rules)
        _warn_of_moved_rows(partition, rules)
        return partition

    def _alphas(self, mixture: Mixture, labels: Labels) -> NDArray[np.float64]:
        """Return the alphas in the labels' class order, with 0 for a class that has no row."""
        if len(self.assignments) * len(labels.names) > MAX_CELLS:
            raise ValueError(
                f"{len(self.assignments):,} clients x {len(labels.names):,} classes is over the "
                f"limit of {MAX_CELLS:,}. Check that the labels are classes, or lower num_clients."
            )
        fitted = mixture.for_classes(labels.names).for_supply(labels.supply)
        alphas = fitted.alphas * (labels.supply > 0)
        starved = np.flatnonzero(~alphas.any(axis=1) & (mixture.weights > 0))
        if starved.size:
            raise ValueError(
                f"The data has no row of any class that component {listing(starved)} allows. "
                "Raise its alpha for another class, or set its weight to 0."
            )
        return alphas


def _warn_of_moved_rows(partition: Partition, rules: Rules) -> None:
    moved = partition.moved_rows / len(partition.rows)
    if moved > NOTABLE_SHIFT and rules.use_all_rows is not True:
        _LOG.warning(
            "Some classes ran out, so %.0f%% of the clients' rows are of another class than the "
            "mixture drew. %s",
            100 * moved,
            "use-all-rows = false keeps the drawn shares, on fewer rows."
            if rules.use_all_rows
            else "The diagnostics name them; replace=True keeps the drawn shares.",
        )
