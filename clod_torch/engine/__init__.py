"""Cached, resumable work for the commands."""
