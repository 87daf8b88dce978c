"""Draw the report's figures, and save them."""
