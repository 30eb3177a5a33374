"""The parts of ESPnet that are replaced or wrapped. A module's name is a value of `--keep`.

Each module has a list `REPLACEMENTS`, and a JSON file of the same name (see `known_versions`). A
part is imported only after one of its ESPnet modules has been.
"""
