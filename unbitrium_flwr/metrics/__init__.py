"""Client drift, its summary over a round, and the severity table."""

from unbitrium_flwr.metrics.drift_norm import ClientDriftNorm
from unbitrium_flwr.metrics.severity import BAND_EDGES, Severity
from unbitrium_flwr.metrics.summary import DriftSummary

__all__ = ["BAND_EDGES", "ClientDriftNorm", "DriftSummary", "Severity"]
