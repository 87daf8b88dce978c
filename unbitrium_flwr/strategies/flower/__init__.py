"""All that is known of Flower's two APIs and of its classes."""
