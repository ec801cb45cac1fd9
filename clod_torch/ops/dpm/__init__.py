"""Root and part scoring for deformable part models."""
