"""The stored format of studies and deployments. It works on the base install."""
