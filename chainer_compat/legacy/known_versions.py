"""The digests of ESPnet's upstream definitions, which `tools/known_versions` writes to `parts`."""

import functools
import json
import os

# Module name -> title of a replacement -> digest -> name of that upstream version.
VersionTable = dict[str, dict[str, dict[str, str]]]


@functools.cache
def load_version_tables() -> dict[str, VersionTable]:
    """Return the table of each part, by the part's name."""
    directory, tables = os.path.join(os.path.dirname(__file__), "parts"), {}
    for filename in sorted(os.listdir(directory)):
        if filename.endswith(".json"):
            with open(os.path.join(directory, filename), "rb") as file:
                tables[filename.removesuffix(".json")] = json.load(file)
    return tables


def list_replaceable_modules() -> list[str]:
    """Return the names of the ESPnet modules for which some part declares a replacement."""
    return sorted({name for table in load_version_tables().values() for name in table})
