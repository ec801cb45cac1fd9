"""Fuses detector and classifier scores into calibrated probabilities."""

from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates

__all__ = ["Rescorer", "ScoredCandidates"]
