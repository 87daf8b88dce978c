"""One finished partition: how it is made from drawn shares, and how it is measured."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation import sizes as sizing
from unbitrium_flwr.partitioning.allocation.dealing import Counts, deal_rows, fit_to_supply
from unbitrium_flwr.partitioning.allocation.diagnostics import (
    Diagnostics,
    cluster_measures,
    total_variation,
)
from unbitrium_flwr.partitioning.allocation.draws import Stream, generator, round_shares
from unbitrium_flwr.partitioning.allocation.max_flow import Groups, Ints
from unbitrium_flwr.partitioning.labels import Labels

NOTABLE_SHIFT = 0.05


@dataclass(frozen=True)
class Rules:
    """The options of `MoDMSampler` that decide how rows are shared out."""

    seed: int
    use_all_rows: bool | Literal["auto"]
    replace: bool
    multinomial: bool
    rare_below: float


@dataclass(frozen=True, eq=False)
class Partition:
    """The clients' rows, laid end to end, with what is needed to measure them."""

    labels: Labels
    rows: Ints
    counts: Counts
    drawn_shares: NDArray[np.float32]
    wished_sizes: NDArray[np.float64]
    moved_rows: int

    @cached_property
    def offsets(self) -> list[int]:
        """Where each client's rows start, and where the last one's end."""
        return [0, *np.cumsum(self.counts.sum(axis=1)).tolist()]

    def rows_of(self, client: int) -> Ints:
        """Return a copy of one client's rows."""
        if not 0 <= client < len(self.counts):
            raise ValueError(f"Clients are numbered 0 to {len(self.counts) - 1}, not {client!r}.")
        return self.rows[self.offsets[client] : self.offsets[client + 1]].copy()

    def shares(self) -> NDArray[np.float32]:
        """Return the label shares that clients really have."""
        return np.divide(self.counts, self.counts.sum(axis=1, keepdims=True), dtype=np.float32)

    def hold_out(self, client: int, fraction: float, seed: int) -> tuple[Ints, Ints]:
        """Split one client's rows in two, class by class."""
        if not 0 < fraction < 1:
            raise ValueError(f"The held-out fraction must be between 0 and 1, not {fraction!r}.")
        rows = self.rows_of(client)
        # A row drawn twice must not land on both sides.
        distinct, position = np.unique(rows, return_inverse=True)
        if len(distinct) < 2:
            raise ValueError(f"Client {client} has one row, which cannot be split. Raise min_size.")
        rng = generator(seed, Stream.HOLDOUT, client)
        by_class = np.lexsort((rng.random(len(distinct)), self.labels.codes[distinct]))
        total = np.clip([round(fraction * len(distinct))], 1, len(distinct) - 1)
        held = np.empty(len(distinct), bool)
        held[by_class] = round_shares(np.ones((1, len(distinct))), total, rng)[0]
        return rows[~held[position]], rows[held[position]]

    def diagnose(self, components: Ints, num_components: int) -> Diagnostics:
        """Measure the partition."""
        shares, sizes = self.shares(), np.diff(self.offsets)
        shift = total_variation(shares, self.drawn_shares)
        members = np.bincount(components, minlength=num_components)
        used = np.zeros(len(self.labels.codes), bool)
        used[self.rows] = True
        names, supply = np.array(self.labels.names), self.labels.supply
        given = self.counts.sum(axis=0)
        drawn = np.einsum("k,kc->c", sizes * 1.0, self.drawn_shares)
        short = (given == supply) & (drawn > (1 + NOTABLE_SHIFT) * given + 1)
        wished = self.wished_sizes / self.wished_sizes.sum()
        distance, variance = cluster_measures(shares, components)
        return Diagnostics(
            num_components=int(np.count_nonzero(members)),
            component_sizes=tuple(members.tolist()),
            inter_component_emd=distance,
            intra_component_variance=variance,
            client_sizes=(int(sizes.min()), int(np.median(sizes)), int(sizes.max())),
            used_rows=int(used.sum()),
            unused_rows=int((~used).sum()),
            unlabelled_rows=self.labels.unlabelled,
            moved_rows=self.moved_rows,
            mean_share_shift=float(shift.mean()),
            max_share_shift=float(shift.max()),
            size_shift=float(total_variation(sizes / sizes.sum(), wished)),
            short_classes=tuple(names[short].tolist()),
            absent_classes=tuple(names[supply == 0].tolist()),
        )


def share_out(
    labels: Labels, shares: NDArray[np.float32], wish: sizing.SizeWish, groups: Groups, rules: Rules
) -> Partition:
    """Give clients rows, as near to `shares` and `wish` as the labels allow."""
    if rules.replace:
        sizes = sizing.sizes_with_replacement(wish, int(labels.supply.sum()))
        supply = np.where(labels.supply > 0, sizes.sum(), 0)
    else:
        supply = labels.supply
        sizing.check_reachable(wish.base, groups, supply, labels.names)
        if rules.use_all_rows is True:
            sizing.check_all_rows_fit(wish, groups, supply, labels.names)
        if rules.use_all_rows:
            sizes = sizing.sizes_using_all_rows(wish, groups, supply, rules.seed)
        else:
            sizes = sizing.largest_sizes(wish, shares, groups, supply, rules.rare_below)
    rng = generator(rules.seed, Stream.COUNTS)
    if rules.multinomial:
        counts = _multinomial_counts(shares, sizes, rng)
    else:
        counts = round_shares(shares, sizes, rng, shuffle=True)
    moved = fit_to_supply(counts, shares, groups, supply, rng)
    rng = generator(rules.seed, Stream.ROWS)
    rows = deal_rows(counts, labels.codes, labels.supply, rules.replace, rng)
    wished = wish.base + wish.weight * (sizes.sum() - wish.base.sum()) / wish.weight.sum()
    return Partition(labels, rows, counts, shares, wished, moved)


def _multinomial_counts(
    shares: NDArray[np.float32], sizes: Ints, rng: np.random.Generator
) -> Counts:
    chances = shares / shares.sum(axis=1, keepdims=True, dtype=np.float64)
    counts = rng.multinomial(sizes, chances).astype(np.int32)
    # NumPy gives the last class whatever rounding leaves over, even at a share of zero.
    stray = np.flatnonzero(counts[:, -1] * (shares[:, -1] == 0))
    counts[stray, shares[stray].argmax(axis=1)] += counts[stray, -1]
    counts[stray, -1] = 0
    return counts
