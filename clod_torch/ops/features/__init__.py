"""Dense image features and feature pyramids."""
