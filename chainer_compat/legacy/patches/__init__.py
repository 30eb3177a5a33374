"""Patches for library changes since 2019 that break old code or change its results.

To add one, write a function that takes the imported module, in the file for that library, and list
it in `legacy/importing/registry.py`. `legacy/patching.py` has the helpers.
"""
