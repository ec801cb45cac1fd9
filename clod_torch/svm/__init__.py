"""Support vector machines for any tensors."""

from clod_torch.svm.base import SVM, SolverReport
from clod_torch.svm.linear import LinearSVM
from clod_torch.svm.rbf import RBFSVM

__all__ = ["RBFSVM", "SVM", "LinearSVM", "SolverReport"]
