"""Optimizers for the SVM objective."""
