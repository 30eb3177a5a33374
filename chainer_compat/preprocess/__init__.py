"""ESPnet1's preprocessing configs: SpecAugment, CMVN, deltas, spectra and perturbations.

All steps compute with NumPy. Importing torch would slow the feature scripts, and its thread
pool hangs in the workers that Chainer forks.
"""

from chainer_compat.preprocess.step import PreprocessError
from chainer_compat.preprocess.transformation import Transformation

__all__ = ["PreprocessError", "Transformation"]
