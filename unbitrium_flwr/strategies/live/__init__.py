"""What a deployment shows while it runs, and what lets it go on after a restart."""
