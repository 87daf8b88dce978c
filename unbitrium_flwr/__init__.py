"""Measure and steer client drift in Flower."""
