"""Every setting, typed and checked. Importing this does not import torch."""

from clod_torch.config.checks import get_field_values
from clod_torch.config.classifier import (
    BackboneSettings,
    BagOfWordsSettings,
    ClassifierSettings,
    CodebookSettings,
    CommonSettings,
    Encoder,
    ExampleSource,
    FisherSettings,
    Pooling,
)
from clod_torch.config.commands import (
    DRAW_THRESHOLD,
    CacheConfig,
    CandidatesConfig,
    DataConfig,
    EvaluateConfig,
    FitConfig,
    JobConfig,
    PredictConfig,
    ResultsFormat,
    ScoringConfig,
    TaggedConfig,
    TestConfig,
    TrainerConfig,
)
from clod_torch.config.detector import DetectorConfig, DetectorSettings, DetectorTraining
from clod_torch.config.rescorer import RescorerSettings

__all__ = [
    "DRAW_THRESHOLD",
    "BackboneSettings",
    "BagOfWordsSettings",
    "CacheConfig",
    "CandidatesConfig",
    "ClassifierSettings",
    "CodebookSettings",
    "CommonSettings",
    "DataConfig",
    "DetectorConfig",
    "DetectorSettings",
    "DetectorTraining",
    "Encoder",
    "EvaluateConfig",
    "ExampleSource",
    "FisherSettings",
    "FitConfig",
    "JobConfig",
    "Pooling",
    "PredictConfig",
    "RescorerSettings",
    "ResultsFormat",
    "ScoringConfig",
    "TaggedConfig",
    "TestConfig",
    "TrainerConfig",
    "get_field_values",
]
