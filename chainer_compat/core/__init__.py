"""Definitions that all layers share. This package imports no other package of the project."""
