import pytest
import torch

from clod_torch import ClodError, LinearSVM, SVMStage
from clod_torch.config import TrainerConfig
from clod_torch.lightning.trainer import run_stage


def test_run_stage_ignores_slurm_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "clod")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("the checkpoint of another program")
    features = torch.randn(20, 2)
    stage = SVMStage(LinearSVM(), features, features[:, 0] > 0)
    run_stage("svm", stage, TrainerConfig(logger=False), features.device, tmp_path)
    assert stage.svm.report.converged


def test_svm_stage_rejects_an_array():
    features = torch.randn(20, 2)
    with pytest.raises(ClodError, match=r"^x must be a torch\.Tensor, not ndarray"):
        SVMStage(LinearSVM(), features.numpy(), features[:, 0] > 0)
