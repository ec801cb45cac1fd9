"""Accelerated implementations of ops. Only `ops.dispatch` imports them."""
