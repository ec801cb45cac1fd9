"""Fits the detector, the classifier and the rescorer."""
