"""Estimate a mixture from real clients' label counts."""

from unbitrium_flwr.partitioning.fitting.fit import Fit, fit_mixture

__all__ = ["Fit", "fit_mixture"]
