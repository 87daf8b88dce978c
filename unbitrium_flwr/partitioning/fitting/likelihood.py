"""The posterior of a Dirichlet-multinomial mixture, and the climb to its peak."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr._extras import needs_simulation_extra

with needs_simulation_extra("Fitting a mixture"):
    from scipy.optimize import Bounds, minimize
    from scipy.sparse import csr_array
    from scipy.special import digamma, gammaln, softmax

Floats = NDArray[np.float64]

LOG_ALPHA_LIMIT = np.log(1e6)
# The prior is on a component's log alphas less those of one Dirichlet fitted to all clients.
# Their mean (the concentration) and their spread (the shape) have Student-t priors, which hold
# a component with little evidence near the pooled fit and let go of one with much.
_FREEDOM = 3.0
_CONCENTRATION_SCALE = 1.0
_SHAPE_SCALE = 0.15
_PRIOR_CLIENTS = 1.0


@dataclass(frozen=True)
class Estimate:
    """A mixture, with each client's chance of belonging to each component."""

    weights: Floats
    log_alphas: Floats
    membership: Floats
    client_likelihood: Floats
    log_posterior: float


class Likelihood:
    """Clients' counts, laid out so that each gamma function is evaluated once.

    A client's log likelihood is a sum of terms that depend only on a (class, count) pair or on
    its size. Few of those are distinct, and a sparse matrix says who has which.
    """

    def __init__(self, counts: NDArray[np.int64]) -> None:
        self.counts = counts
        num_clients, num_classes = counts.shape
        # The size is one more column, whose alpha is the sum of the others.
        table = csr_array(np.column_stack([counts, counts.sum(axis=1)]))
        keys, term = np.unique(table.data * (num_classes + 1) + table.indices, return_inverse=True)
        count, self._column = np.divmod(keys, num_classes + 1)
        self._count = count[:, None].astype(np.float64)
        sign = np.where(table.indices == num_classes, -1.0, 1.0)
        self._terms = csr_array((sign, term, table.indptr), (num_clients, len(keys)))
        self._holders = self._terms.T.tocsr()
        self._by_column = csr_array(
            (np.ones(len(keys)), (self._column, np.arange(len(keys)))), (num_classes + 1, len(keys))
        )

    def estimate(self, weights: Floats, log_alphas: Floats, centre: Floats) -> Estimate:
        """Evaluate one mixture."""
        alphas = _with_total(log_alphas)
        terms = gammaln(alphas[self._column] + self._count) - gammaln(alphas)[self._column]
        joint = np.ascontiguousarray((self._terms @ terms).T) + np.log(weights)[:, None]
        top = joint.max(axis=0)
        joint = np.exp(joint - top)
        total = joint.sum(axis=0)
        likelihood = top + np.log(total)
        prior = _log_prior(log_alphas - centre)[0] + _PRIOR_CLIENTS * np.log(weights).sum()
        return Estimate(weights, log_alphas, joint / total, likelihood, likelihood.sum() + prior)

    def climb(self, weights: Floats, log_alphas: Floats, centre: Floats, steps: int) -> Estimate:
        """Maximise the posterior from a starting point, with L-BFGS."""
        start = self.estimate(weights, log_alphas, centre)
        # Scaling by the rough curvature lets large and small components converge together.
        scale = np.sqrt(curvature(start))

        def evaluate(point: Floats) -> Estimate:
            table = point.reshape(scale.shape) / scale
            return self.estimate(softmax(table[:, 0]), table[:, 1:], centre)

        def loss(point: Floats) -> tuple[float, Floats]:
            found = evaluate(point)
            slope = self._gradient(found, centre) / scale
            return start.log_posterior - found.log_posterior, -slope.ravel()

        limit = LOG_ALPHA_LIMIT * scale.ravel()
        result = minimize(
            loss,
            (np.column_stack([np.log(weights), log_alphas]) * scale).ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-limit, limit),
            options={"maxiter": steps, "ftol": 1e-9, "gtol": 0.01},
        )
        return evaluate(result.x)

    def concentration_error(self, found: Estimate) -> Floats:
        """Return the standard error of each component's log concentration, from the data alone."""
        alphas = _with_total(found.log_alphas)
        scores = (self._terms @ self._slopes(alphas)).T * found.membership
        scores -= found.membership * (
            scores.sum(axis=1, keepdims=True)
            / (found.membership.sum(axis=1, keepdims=True) + 1e-12)
        )
        return 1 / np.sqrt(np.square(scores).sum(axis=1) + 1e-12)

    def _slopes(self, alphas: Floats) -> Floats:
        """Return each term's derivative by the log of its alpha."""
        theirs = alphas[self._column]
        return theirs * (digamma(theirs + self._count) - digamma(alphas)[self._column])

    def _gradient(self, found: Estimate, centre: Floats) -> Floats:
        alphas = _with_total(found.log_alphas)
        slope = self._by_column @ ((self._holders @ found.membership.T) * self._slopes(alphas))
        by_alphas = (slope[:-1] + slope[-1] * alphas[:-1] / alphas[-1]).T
        members = found.membership.sum(axis=1) + _PRIOR_CLIENTS
        by_weights = members - members.sum() * found.weights
        return np.column_stack([by_weights, by_alphas + _log_prior(found.log_alphas - centre)[1]])


def curvature(found: Estimate) -> Floats:
    """Return the posterior's rough curvature along each log weight (first column) and log alpha."""
    members = found.membership.sum(axis=1, keepdims=True)
    alphas = np.exp(found.log_alphas)
    return 1 + members * np.column_stack([np.full(len(alphas), 0.5), alphas / (1 + alphas)])


def _with_total(log_alphas: Floats) -> Floats:
    """Return classes x components alphas, with their sums as a last row."""
    alphas = np.exp(log_alphas.T)
    return np.vstack([alphas, alphas.sum(axis=0)])


def _log_prior(offsets: Floats) -> tuple[float, Floats]:
    """Return the log prior of components x classes offsets, and its gradient."""
    num_classes = offsets.shape[1]
    level = offsets.mean(axis=1, keepdims=True)
    shape = offsets - level
    level_room = _FREEDOM * _CONCENTRATION_SCALE**2 + level**2
    power = _FREEDOM + num_classes - 1
    shape_room = power * _SHAPE_SCALE**2 + np.square(shape).sum(axis=1, keepdims=True)
    value = -((_FREEDOM + 1) * np.log(level_room) + power * np.log(shape_room)).sum() / 2
    return value, -(_FREEDOM + 1) * level / level_room / num_classes - power * shape / shape_room
