"""Served tasks, over HTTP and gRPC."""
