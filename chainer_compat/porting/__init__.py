"""Support for training without ESPnet's trainer and without Chainer."""

from chainer_compat.porting.experiment import Experiment
from chainer_compat.porting.noam import NoamOpt, get_std_opt
from chainer_compat.porting.plain_loop import Progress, resume_loop, save_loop
from chainer_compat.porting.training_log import TrainingLog

__all__ = [
    "Experiment",
    "NoamOpt",
    "Progress",
    "TrainingLog",
    "get_std_opt",
    "resume_loop",
    "save_loop",
]
