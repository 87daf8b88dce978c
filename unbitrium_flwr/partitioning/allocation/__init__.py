"""From a mixture's draws to each client's rows."""
