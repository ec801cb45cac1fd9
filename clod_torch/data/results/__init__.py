"""Results files of any format: read, matched to images and classes, and written."""

from clod_torch.data.results.matching import (
    check_matched_results,
    match_results,
    select_searched_classes,
)
from clod_torch.data.results.reading import name_classes, read_results, read_rows
from clod_torch.data.results.writing import (
    choose_format,
    list_output_paths,
    write_class_scores,
    write_detections,
)

__all__ = [
    "check_matched_results",
    "choose_format",
    "list_output_paths",
    "match_results",
    "name_classes",
    "read_results",
    "read_rows",
    "select_searched_classes",
    "write_class_scores",
    "write_detections",
]
