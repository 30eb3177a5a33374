"""Which distribution provides a module that recipes import.

A module's name is never taken for a distribution's: on PyPI, that name may belong to anyone.
"""

import shlex
import sys
from importlib.util import find_spec

from chainer_compat.legacy.setup.installer import ESPNET_IMPORTS

# Each of these is provided by the PyPI project of the same name.
_SAME_NAME = """
    ci_sdr configargparse ctc_segmentation editdistance espnet_model_zoo fairseq fastdtw filelock
    gdown gtn h5py humanfriendly inflect jaconv jieba joblib kaldiio kenlm librosa lxml matplotlib
    mir_eval morfessor museval nara_wpe nltk nnmnkwii numba numexpr numpy pandas parallel_wavegan
    pesq phonemizer pydub pyopenjtalk pypinyin pysptk pystoi pytorch_wpe pyworld regex requests
    resampy s3prl sacrebleu sacremoses scipy sentencepiece six soundfile tensorboard tensorboardX
    torch_complex torch_optimizer torchaudio tqdm transformers typeguard underthesea unidecode wandb
    webrtcvad
"""
# A top-level module, and the requirement that pip needs for it.
_REQUIREMENTS = {name: name for name in _SAME_NAME.split()} | {
    "Levenshtein": "Levenshtein",
    "MeCab": "mecab-python3",
    "PIL": "pillow",
    "aifc": "standard-aifc",
    "audioop": "audioop-lts",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "distutils": "setuptools",
    # espnet_tts_frontend requires this fork, whose files the original g2p_en would overwrite.
    "g2p_en": "espnet-g2p-en",
    "kaldi_io": "kaldi_io",
    "mmseg": "git+https://github.com/kamo-naoyuki/py3mmseg",
    "pytorch_lamb": "git+https://github.com/cybertronai/pytorch-lamb",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "sunau": "standard-sunau",
    "tacotron_cleaner": "espnet_tts_frontend",
    "vietnamese_cleaner": "espnet_tts_frontend",
    "yaml": "pyyaml",
}


def suggest_installation(module: str) -> str:
    """Return the suggested fix for a `module` that this Python cannot find."""
    requirement = _REQUIREMENTS.get(module)
    if module in ("chainer", "torch") or requirement in ESPNET_IMPORTS:
        return f"{shlex.quote(sys.executable)} -m chainer_compat setup"
    if requirement:
        return format_install_command(requirement)
    if module == "imp":
        return "edit the script to use importlib, since Python 3.12 removed imp"
    if "." in module:
        return f"restore the file of {module}, or correct the import"
    return (
        f"install the package that provides {module}, or add its directory to PYTHONPATH in "
        "path.sh; a project of that name on PyPI may be unrelated"
    )


def format_install_command(*arguments: str) -> str:
    """Return the shell command that passes `arguments` to this Python's package installer."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])
