"""Latent SVM training of deformable part models (DPMs), in the stages of voc-release5."""
