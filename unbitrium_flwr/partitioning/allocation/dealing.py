"""From the counts that clients want to the rows that they get."""

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation.draws import round_shares
from unbitrium_flwr.partitioning.allocation.max_flow import Groups, Ints, route

Counts = NDArray[np.int32]

# Lets a client take an allowed class of which it drew nothing, when nothing else is left.
_LAST_RESORT = np.float32(1e-30)


def fit_to_supply(
    counts: Counts,
    shares: NDArray[np.float32],
    groups: Groups,
    supply: Ints,
    rng: np.random.Generator,
) -> int:
    """Change `counts` in place until no class is overdrawn, keeping each client's size.

    An overdrawn class is cut by the same fraction for all its clients. They make up the loss
    from the classes with rows left, in proportion to their own shares. Returns the number of
    rows that changed class.
    """
    owed = _cut(counts, supply, rng)
    moved = int(owed.sum())
    _refill(counts, owed, shares, groups, supply - counts.sum(axis=0), rng)
    if owed.any():
        moved += _swap_between_groups(counts, owed, shares, groups, supply, rng)
    return moved


def _cut(counts: Counts, supply: Ints, rng: np.random.Generator) -> Ints:
    """Cut overdrawn classes down to their supply, and return what each client lost."""
    over = np.flatnonzero(counts.sum(axis=0) > supply)
    wanted = counts.take(over, axis=1)
    kept = round_shares(wanted.T, supply[over], rng).T
    counts[:, over] = kept
    return (wanted - kept).sum(axis=1, dtype=np.int64)


def _refill(
    counts: Counts,
    owed: Ints,
    shares: NDArray[np.float32],
    groups: Groups,
    spare: Ints,
    rng: np.random.Generator,
) -> None:
    """Pay what is `owed` from `spare`. Each pass pays everyone or empties a class."""
    while True:
        classes = np.flatnonzero(spare)
        allowed = groups.allowed[:, classes]
        clients = np.flatnonzero(owed * allowed.sum(axis=1)[groups.of_client])
        if not clients.size:
            return
        cells = np.ix_(clients, classes)
        liking = (shares[cells] + _LAST_RESORT) * allowed[groups.of_client[clients]]
        extra = round_shares(liking, owed[clients], rng, shuffle=True)
        owed[clients] = _cut(extra, spare[classes], rng)
        counts[cells] += extra
        spare[classes] -= extra.sum(axis=0)


def _swap_between_groups(
    counts: Counts,
    owed: Ints,
    shares: NDArray[np.float32],
    groups: Groups,
    supply: Ints,
    rng: np.random.Generator,
) -> int:
    """Free rows for clients whose allowed classes are all gone, by moving other clients on."""
    members = groups.members()
    held = np.array([counts[clients].sum(axis=0) for clients in members], np.int64)
    flow = held.copy()
    route(flow, held.sum(axis=1) + groups.total(owed).astype(np.int64), groups.allowed, supply)
    for group in np.flatnonzero((flow != held).any(axis=1)):
        clients = members[group]
        theirs = counts[clients]
        lost = owed[clients] + _cut(theirs, flow[group], rng)
        alone = Groups(np.zeros_like(clients), groups.allowed[group, None])
        _refill(theirs, lost, shares[clients], alone, flow[group] - theirs.sum(axis=0), rng)
        counts[clients] = theirs
    return int(np.maximum(held - flow, 0).sum())


def deal_rows(
    counts: Counts,
    codes: NDArray[np.integer],
    supply: Ints,
    replace: bool,
    rng: np.random.Generator,
) -> Ints:
    """Pick random rows to match `counts`: client after client, each one's in random order."""
    cells = np.flatnonzero(counts > 0)
    seats = np.repeat((cells % len(supply)).astype(codes.dtype), counts.ravel()[cells])
    pools = np.split(_order_by_class(codes), np.cumsum(supply))
    picked = []
    for pool, demand in zip(pools, counts.sum(axis=0), strict=False):
        if replace:
            picked.append(rng.choice(pool, demand))
        else:
            rng.shuffle(pool)
            picked.append(pool[:demand])
    rows = np.empty(len(seats), np.int64)
    rows[_order_by_class(seats)] = np.concatenate(picked)
    start = 0
    for end in np.cumsum(counts.sum(axis=1)).tolist():
        rng.shuffle(rows[start:end])
        start = end
    return rows


def _order_by_class(codes: NDArray[np.integer]) -> Ints:
    """Return a stable argsort, by the quickest of NumPy's sorts for the number of classes."""
    if codes.itemsize == 1:
        return np.argsort(codes, kind="stable")
    keys = codes.astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(codes))
    keys.sort()
    keys &= (1 << 32) - 1
    return keys
