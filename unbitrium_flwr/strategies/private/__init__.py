"""Drift where the server may not see, or may not tell of, single updates."""
