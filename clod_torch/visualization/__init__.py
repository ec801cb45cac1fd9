"""Drawings of detections and filters, precision-recall curves, and the HTML report."""
