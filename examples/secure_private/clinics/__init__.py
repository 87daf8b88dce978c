"""Federated logistic regression under secure aggregation and differential privacy."""
