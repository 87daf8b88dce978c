"""One client's round of training."""
