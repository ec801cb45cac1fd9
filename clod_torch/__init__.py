"""The Classification Leveraged Object Detector in PyTorch."""

# Names are imported on first use, because torch and Lightning each take seconds.
lazy from clod_torch import config as config, estimators as estimators, ops
lazy from clod_torch.classifier import BackboneClassifier, BagOfWordsClassifier, FisherClassifier
lazy from clod_torch.commands.evaluate import evaluate
lazy from clod_torch.commands.fit import fit
lazy from clod_torch.commands.predict import predict
lazy from clod_torch.commands.test import test
lazy from clod_torch.detector import DeformablePartDetector
lazy from clod_torch.detector.external import ExternalDetector, relabel
lazy from clod_torch.errors import ClodError
lazy from clod_torch.evaluation.metric import VOCAveragePrecision
lazy from clod_torch.io.images import read_image
lazy from clod_torch.lightning.datamodule import CLODDataModule
lazy from clod_torch.lightning.module import CLODModule
lazy from clod_torch.lightning.stages import KMeansStage, RescorerStage, SVMStage
lazy from clod_torch.model import CLOD
lazy from clod_torch.rescoring import Rescorer
lazy from clod_torch.svm import RBFSVM, LinearSVM
lazy from clod_torch.visualization.drawing import draw_detections

__version__ = "0.10.0"
__all__ = [
    "CLOD",
    "RBFSVM",
    "BackboneClassifier",
    "BagOfWordsClassifier",
    "CLODDataModule",
    "CLODModule",
    "ClodError",
    "DeformablePartDetector",
    "ExternalDetector",
    "FisherClassifier",
    "KMeansStage",
    "LinearSVM",
    "Rescorer",
    "RescorerStage",
    "SVMStage",
    "VOCAveragePrecision",
    "draw_detections",
    "evaluate",
    "fit",
    "ops",
    "predict",
    "read_image",
    "relabel",
    "test",
]
