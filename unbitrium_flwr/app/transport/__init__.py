"""Carry many runs' and clients' messages over however many SuperNodes there are."""
