"""Which rows can go where, when zero alphas bar classes from components.

Clients that may hold the same classes form a group. Sharing the classes' rows among the
groups is a maximum-flow problem on a small groups x classes table.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Groups:
    """Each client's group, and the groups x classes table of what a group may hold."""

    of_client: Ints
    allowed: Mask

    @classmethod
    def from_alphas(cls, alphas: NDArray[np.float64], components: Ints) -> Groups:
        """Group the components that have clients by their zeros."""
        if alphas.all():
            return cls(np.zeros_like(components), np.ones((1, alphas.shape[1]), bool))
        used, of_client = np.unique(components, return_inverse=True)
        allowed, of_used = np.unique(alphas[used] > 0, axis=0, return_inverse=True)
        return cls(of_used.ravel()[of_client], allowed)

    def total(self, per_client: Ints | NDArray[np.float64]) -> NDArray[np.float64]:
        """Sum a value over each group's clients."""
        return np.bincount(self.of_client, per_client, len(self.allowed)).astype(np.float64)

    def members(self) -> list[Ints]:
        """List each group's clients."""
        ends = np.cumsum(np.bincount(self.of_client))
        return np.split(np.argsort(self.of_client, kind="stable"), ends[:-1])


def route(flow: Ints, demand: Ints, allowed: Mask, supply: Ints) -> Mask:
    """Grow `flow` (groups x classes) in place until it meets `demand` or cannot grow.

    Returns the groups that together want more rows than their classes have: none on success.
    """
    short, spare = demand - flow.sum(axis=1), supply - flow.sum(axis=0)
    for group in np.flatnonzero(short > 0).tolist():
        reachable = np.minimum(np.cumsum(spare * allowed[group]), short[group])
        taken = np.diff(reachable, prepend=0)
        flow[group] += taken
        spare -= taken
        short[group] -= reachable[-1]
    stuck = np.zeros(len(flow), bool)
    for group in np.flatnonzero(short > 0).tolist():
        while short[group] > 0 and not stuck[group]:
            takers, classes = _find_chain(flow, group, allowed, spare > 0, stuck)
            if takers:
                given_up = (takers[:-1], classes[1:])
                amount = flow[given_up].min(initial=min(short[group], spare[classes[0]]))
                flow[takers, classes] += amount
                flow[given_up] -= amount
                spare[classes[0]] -= amount
                short[group] -= amount
    return stuck


def _find_chain(
    flow: Ints, start: int, allowed: Mask, has_spare: Mask, stuck: Mask
) -> tuple[list[int], list[int]]:
    """Search, breadth first, for swaps that free a row for `start`.

    Group takers[i] takes rows of classes[i] and gives up rows of classes[i + 1]; classes[0]
    has rows to spare. If there is no such chain, every group met is marked in `stuck`.
    """
    taker_of = np.full(allowed.shape[1], -1)
    gives_up = np.full(len(flow), -1)
    seen = stuck.copy()
    frontier = np.array([start])
    while frontier.size:
        seen[frontier] = True
        classes = np.flatnonzero(allowed[frontier].any(axis=0) & (taker_of < 0))
        if not classes.size:
            break
        taker_of[classes] = frontier[allowed[np.ix_(frontier, classes)].argmax(axis=0)]
        if has_spare[classes].any():
            chain = [classes[has_spare[classes]][0]]
            while taker_of[chain[-1]] != start:
                chain.append(gives_up[taker_of[chain[-1]]])
            return taker_of[chain].tolist(), chain
        holds = flow[:, classes] > 0
        frontier = np.flatnonzero(holds.any(axis=1) & ~seen)
        gives_up[frontier] = classes[holds[frontier].argmax(axis=1)]
    stuck |= seen
    return [], []


def fair_totals(base: Ints, weight: NDArray[np.float64], allowed: Mask, supply: Ints) -> Ints:
    """Share out every allowed row: `base`, and the rest as near to `weight` as zeros permit.

    `base` itself must be within reach. The groups that are worst off are settled first.
    """
    totals = np.zeros(len(base), np.int64)
    waiting = np.ones(len(base), bool)
    supply = supply.copy()
    while waiting.any():
        stuck = waiting
        while stuck.any():
            tight = stuck
            theirs = supply * allowed[tight].any(axis=0)
            level = (theirs.sum() - base[tight].sum()) / weight[tight].sum()
            demand = (base + np.floor(level * weight).astype(np.int64)) * tight
            flow = np.zeros(allowed.shape, np.int64)
            stuck = route(flow, demand, allowed, theirs)
        while flow.sum() < theirs.sum():
            demand += tight
            route(flow, demand, allowed, theirs)
        totals += flow.sum(axis=1)
        supply -= theirs
        waiting = waiting & ~tight
    return totals
