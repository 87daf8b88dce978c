"""Data sets, decoded once into NumPy arrays."""

from unbitrium_flwr.training.data.dataset import Dataset
from unbitrium_flwr.training.data.sources import load_dataset

__all__ = ["Dataset", "load_dataset"]
