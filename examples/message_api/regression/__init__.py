"""Federated linear regression."""
