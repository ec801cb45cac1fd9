"""Data set layouts, one module for each. `find_layout` recognizes and indexes a data set."""

from clod_torch.data.layouts.base import Entry, Layout
from clod_torch.data.layouts.discovery import find_layout

__all__ = ["Entry", "Layout", "find_layout"]
