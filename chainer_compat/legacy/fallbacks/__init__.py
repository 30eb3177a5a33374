"""Implementations of packages that recipes import, and that no longer build or exist."""
