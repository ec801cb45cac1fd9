"""The deformable part model (DPM) detector."""

from clod_torch.detector.dpm import DeformablePartDetector

__all__ = ["DeformablePartDetector"]
