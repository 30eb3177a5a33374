"""What `setup` and `doctor` report."""

import msgspec


class Problem(msgspec.Struct, frozen=True, rename={"description": "what", "fix": "cure"}):
    """Something that prevents a recipe from running, and the suggested fix."""

    description: str
    fix: str
