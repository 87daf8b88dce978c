"""From a round's summary to the next round's settings."""
