"""Bytes at rest: stores, shards, indexes, manifests and source formats. Imports neither torch nor Ray."""
