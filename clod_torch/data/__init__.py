"""Data set layouts, splits, and results files matched to them."""
