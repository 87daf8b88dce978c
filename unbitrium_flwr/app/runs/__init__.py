"""The server's side of the runs."""
