"""The Flower app: one ServerApp and one ClientApp for single runs and studies alike."""
