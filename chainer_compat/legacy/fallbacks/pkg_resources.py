"""The part of `pkg_resources` that recipes and `chainer.testing` use. setuptools 82 removed it."""

from importlib.metadata import PackageNotFoundError as DistributionNotFound
from importlib.metadata import distribution as get_distribution

from packaging.requirements import Requirement
from packaging.version import parse as parse_version

__all__ = [
    "DistributionNotFound",
    "ResolutionError",
    "WorkingSet",
    "get_distribution",
    "parse_version",
]


class ResolutionError(Exception):
    pass


class WorkingSet:
    def require(self, *requirements: str) -> None:
        for requirement in map(Requirement, requirements):
            try:
                version = get_distribution(requirement.name).version
            except DistributionNotFound as error:
                raise ResolutionError(requirement) from error
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(requirement)
