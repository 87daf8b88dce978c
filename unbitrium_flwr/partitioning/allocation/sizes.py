"""How many rows each client gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation.draws import Stream, generator, round_shares
from unbitrium_flwr.partitioning.allocation.max_flow import Groups, Ints, fair_totals, route
from unbitrium_flwr.partitioning.checks import listing, non_negative, suggestion, whole_number

MAX_ROWS = 1_000_000_000
_MAX_SIGMA = 10
# Keeps a client whose wish is no more than the minimum in every proportional split.
_LEAST_WEIGHT = 1e-9


@dataclass(frozen=True)
class LogNormalSizes:
    """Skewed client sizes.

    Parameters
    ----------
    sigma : float or one float per component
        Standard deviation of the logarithm of a client's size.
    median : float or one float per component, optional
        The median size. Sizes shrink together where the class supplies do not allow it.
        By default they are as large as the supplies allow.
    """

    sigma: float | Sequence[float] = 1.0
    median: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        if (non_negative("sigma", self.sigma) > _MAX_SIGMA).any():
            raise ValueError(f"sigma must be at most {_MAX_SIGMA}, not {self.sigma!r}.")
        if self.median is not None and (non_negative("median", self.median) < 1).any():
            raise ValueError(f"median must be at least 1 row, not {self.median!r}.")

    def per_component(self, num_components: int) -> NDArray[np.float64]:
        """Return each component's sigma and median, as two rows."""
        table = np.empty((2, num_components))
        try:
            table[0], table[1] = self.sigma, 1 if self.median is None else self.median
        except ValueError:
            raise ValueError(
                f"{self} needs one value, or one for each of the {num_components} components."
            ) from None
        return table


SizeRule = LogNormalSizes | Ints


@dataclass(frozen=True)
class SizeWish:
    """Sizes of `base + level * weight`, at the highest level up to `top` that rows allow."""

    base: Ints
    weight: NDArray[np.float64]
    top: float = np.inf


def check_sizes(sizes: Any, num_clients: int, num_components: int, min_size: int) -> SizeRule:
    """Turn the `sizes` option into a distribution or into one size per client."""
    if isinstance(sizes, str):
        named = {"equal": LogNormalSizes(0.0), "lognormal": LogNormalSizes()}
        if sizes not in named:
            raise ValueError(f"Unknown sizes {sizes!r}. {suggestion(sizes, named)}")
        return named[sizes]
    if isinstance(sizes, LogNormalSizes):
        sizes.per_component(num_components)
        return sizes
    if np.ndim(sizes) == 0:
        sizes = np.full(num_clients, float(whole_number("sizes", sizes, 1)))
    given = non_negative("sizes", sizes)
    if given.shape != (num_clients,):
        raise ValueError(f"sizes has {given.size} entries, but num_clients is {num_clients}.")
    bad = (given < min_size) | (given % 1 != 0)
    if bad.any():
        raise ValueError(
            f"sizes must be whole numbers of at least min_size ({min_size}), "
            f"but one is {given[bad][0]:g}."
        )
    if given.sum() > MAX_ROWS:
        raise ValueError(f"sizes add up to {given.sum():,.0f} rows; the limit is {MAX_ROWS:,}.")
    return given.astype(np.int64)


def draw_wish(
    rule: SizeRule, components: Ints, num_components: int, min_size: int, seed: int
) -> SizeWish:
    """Draw the sizes that clients would like, before any data is seen."""
    if not isinstance(rule, LogNormalSizes):
        return SizeWish(rule, np.ones(len(rule)), top=0)
    sigma, median = rule.per_component(num_components)[:, components]
    drawn = median * np.exp(sigma * generator(seed, Stream.SIZES).standard_normal(len(sigma)))
    base = np.full(len(drawn), min_size)
    if rule.median is None:
        return SizeWish(base, drawn)
    return SizeWish(base, np.maximum(np.rint(drawn) - min_size, _LEAST_WEIGHT), top=1)


def check_reachable(base: Ints, groups: Groups, supply: Ints, names: Sequence[str]) -> None:
    """Refuse sizes that no way of sharing out the rows can meet."""
    need = groups.total(base).astype(np.int64)
    stuck = route(np.zeros(groups.allowed.shape, np.int64), need, groups.allowed, supply)
    if not stuck.any():
        return
    classes = groups.allowed[stuck].any(axis=0)
    clients = stuck[groups.of_client].sum()
    cause = f"{clients:,} clients need {need[stuck].sum():,} rows, but"
    fix = "Lower num_clients, sizes or min_size, or pass replace=True"
    if supply[classes].sum() == supply.sum():
        raise ValueError(f"{cause} the data has {supply.sum():,}. {fix}.")
    raise ValueError(
        f"{cause} their alphas allow only the {supply[classes].sum():,} rows of class "
        f"{listing(np.asarray(names)[classes])}. {fix}, or raise their zero alphas."
    )


def largest_sizes(
    wish: SizeWish, shares: NDArray[np.float32], groups: Groups, supply: Ints, rare_below: float
) -> Ints:
    """Return the largest sizes at which every class but the rare ones meets its demand."""
    average = supply[supply > 0].mean()
    # The half row keeps rounding error from costing every client a row.
    limit = np.where(supply < rare_below * average, average, supply) + 0.5
    # Not BLAS, whose sums vary with the machine and the number of threads.
    fixed, growing = (np.einsum("k,kc->c", x * 1.0, shares) for x in (wish.base, wish.weight))
    wanted = growing > 0
    level = ((limit - fixed)[wanted] / growing[wanted]).min()
    base, weight = groups.total(wish.base).astype(np.int64), groups.total(wish.weight)
    reachable = (fair_totals(base, weight, groups.allowed, supply) - base) / weight
    return _at_level(wish, max(0, min(level, reachable.min(), wish.top)))


def sizes_with_replacement(wish: SizeWish, num_rows: int) -> Ints:
    """Return the sizes wished for; without a stated scale, they add up to the data's size."""
    level = wish.top
    if np.isinf(level):
        level = max(0.0, float(num_rows - wish.base.sum())) / wish.weight.sum()
    total = wish.base.sum() + level * wish.weight.sum()
    if total > MAX_ROWS:
        raise ValueError(f"sizes add up to {total:,.0f} rows; the limit is {MAX_ROWS:,}.")
    return _at_level(wish, level)


def check_all_rows_fit(wish: SizeWish, groups: Groups, supply: Ints, names: Sequence[str]) -> None:
    """Refuse alphas and sizes that leave a row without a place."""
    barred = (supply > 0) & ~groups.allowed.any(axis=0)
    if barred.any():
        raise ValueError(
            f"use_all_rows cannot place class {listing(np.asarray(names)[barred])}: its alpha "
            "is 0 for every client. Raise that alpha, or turn use_all_rows off."
        )
    if wish.top == 0 and wish.base.sum() != supply.sum():
        raise ValueError(
            f"use_all_rows needs sizes that add up to {supply.sum():,} rows, not "
            f"{wish.base.sum():,}. Change the sizes, or turn use_all_rows off."
        )


def sizes_using_all_rows(wish: SizeWish, groups: Groups, supply: Ints, seed: int) -> Ints:
    """Return sizes that take every allowed row, as near to the wish as zero alphas permit."""
    base = groups.total(wish.base).astype(np.int64)
    extra = fair_totals(base, groups.total(wish.weight), groups.allowed, supply) - base
    sizes = wish.base.copy()
    rng = generator(seed, Stream.SIZES, 1)
    for group, clients in enumerate(groups.members()):
        sizes[clients] += round_shares(wish.weight[None, clients], extra[group, None], rng)[0]
    return sizes


def _at_level(wish: SizeWish, level: float) -> Ints:
    return wish.base + np.floor(level * wish.weight * (1 + 1e-12)).astype(np.int64)
