"""Code as recipes of 2020 wrote it. `test_patches.py` runs this file as such a recipe's script.

The script prints the outcome of each `check_` function. Code that is evaluated in
`external_globals` is not recipe code.
"""

import collections
import inspect
import io
import json
import math
import multiprocessing
import random
import sys
import threading
import traceback
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import chainer
import chainer.functions as F
import h5py
import librosa
import numpy as np
import pkg_resources
import pytest
import scipy.signal
import sentencepiece
import torch
import torchaudio
import yaml
from matplotlib.figure import Figure
from torchaudio.functional import resample
from typeguard import check_argument_types, check_return_type

external_globals = {"torch": torch, "librosa": librosa}


def check_script_runs_as_in_plain_python():
    assert (__name__, __spec__, __package__) == ("__main__", None, None)
    assert sys.path[0] + "/script.py" == __file__ == sys.argv[0]
    assert __doc__.startswith("Code as recipes")
    with pytest.raises(ValueError) as raised:
        float("text")
    assert traceback.extract_tb(raised.tb)[-1].line == 'float("text")'


def check_missing_packages_fail_on_use_and_only_recipe_gets_fallbacks():
    assert pkg_resources.get_distribution("numpy").version == np.__version__
    with pytest.raises(ImportError, match=r"uses torchaudio, .*libtorchaudio\.so"):
        torchaudio.load("a.wav")
    with pytest.raises(ImportError, match=r"torchaudio\.functional\.resample"):
        resample()
    with pytest.raises(OSError):
        exec("import torchaudio", external_globals)


def check_assertion_for_torch_1_2_bug_is_disabled():
    ngpu = 2
    assert ngpu == 1, "see https://github.com/pytorch/pytorch/issues/21108"
    with pytest.raises(AssertionError):
        assert ngpu == 1, "any other guard"


def check_none_default_passes_type_check():
    def search(lm: torch.nn.Module = None) -> int:
        assert check_argument_types() and check_return_type(1)
        return 1

    assert search() == 1


def check_removed_names():
    assert np.zeros(1, np.int).dtype == int and np.float is float and np.object is object
    assert np.product([2, 3]) == 6 and np.asscalar(np.ones(1)) == 1 and np.Inf > np.NINF
    assert scipy.convolve([1, 2], [1, 1]).tolist() == [1, 3, 2]
    assert np.allclose(scipy.signal.hanning(5), np.hanning(5))
    assert isinstance([], collections.Iterable)
    assert inspect.getargspec(lambda a, **b: 0).keywords == "b"
    assert not hasattr(np, "never_there") and not hasattr(scipy, "never_there")


def check_arrays_of_one_element_are_numbers():
    assert (int(np.array([3])), float(np.array([[0.5]])), np.int(np.ones(1))) == (3, 0.5, 1)
    assert math.isnan(np.array([np.nan])) and int("11", 2) == 3
    assert list(map(int, [1, np.array([2])])) == [1, 2]
    with pytest.raises(TypeError):
        int(np.array([1, 2]))


def check_array_creation_accepts_old_arguments():
    assert [len(row) for row in np.array([np.ones(2), np.ones(3)])] == [2, 3]
    assert np.array([1, 2], copy=False).tolist() == [1, 2]
    assert np.stack(np.ones(2) for _ in range(3)).shape == (3, 2)
    with pytest.raises(ValueError):
        np.array([[1], [1, 2]], dtype=float)


def check_small_libraries_accept_old_calls():
    assert yaml.load("a: [1]") == {"a": [1]}
    with pytest.raises(yaml.YAMLError):
        yaml.load("!!python/object/apply:os.getcwd []")
    assert sorted(random.sample({1: 2, 3: 4}.items(), 2)) == [(1, 2), (3, 4)]
    random.seed(np.int64(3))
    assert random.randrange(0, 9.0) == random.Random(3).randrange(9)
    assert [e.tag for e in ElementTree.fromstring("<a><b/></a>").getiterator()] == ["a", "b"]
    with h5py.File(io.BytesIO(), "w") as file:
        assert file.create_dataset("x", data=[1, 2]).value.tolist() == [1, 2]
    assert multiprocessing.get_start_method(allow_none=True) is None
    assert multiprocessing.get_context().get_start_method() == "fork"


def check_sentencepiece_accepts_extra_spaces():
    Path("text").write_text("a b c\n")
    flags = "--input=text --model_prefix=pieces   --vocab_size=7 --minloglevel=2 "
    sentencepiece.SentencePieceTrainer.Train(flags)
    assert len(Path("pieces.vocab").read_text().splitlines()) == 7


def check_tick_label_count_may_differ_from_tick_count():
    axes = Figure().subplots()
    axes.set_xticks([0, 1])
    assert [label.get_text() for label in axes.set_xticklabels(["a", "b", "c"])] == ["a", "b"]
    assert [label.get_text() for label in axes.set_xticklabels(["a"])] == ["a", ""]


def check_old_librosa_defaults_apply_only_to_recipe():
    external_globals["wave"] = wave = np.linspace(0.5, 1, 64, dtype="f")
    assert np.array_equal(librosa.stft(wave, 16), librosa.stft(wave, 16, pad_mode="reflect"))
    external_result = eval("librosa.stft(wave, n_fft=16)", external_globals)
    assert np.array_equal(external_result, librosa.stft(wave, 16, pad_mode="constant"))
    with pytest.raises(TypeError):
        librosa.stft(wave, 16, y=wave)


def check_integer_division_truncates_only_in_recipe():
    external_globals["x"] = x = torch.tensor([-7, 7])
    assert (x / 2).tolist() == torch.div(x, 2).tolist() == x.div(x * 0 + 2).tolist() == [-3, 3]
    assert (x // 2).tolist() == (x / np.int64(2)).tolist() == [-3, 3]
    assert (x / 2.0).tolist() == (x.float() / 2).tolist() == [-3.5, 3.5]
    assert torch.div(x, 2, rounding_mode="floor").tolist() == [-4, 3]
    assert eval("(x / 2).tolist(), (x // 2).tolist()", external_globals) == ([-3.5, 3.5], [-4, 3])
    assert eval("torch.full((1,), 2)", external_globals).dtype == torch.long
    assert torch.full((1,), 2).dtype == torch.float
    with torch.device("meta"):
        assert torch.full((1,), 2).is_meta
    alias = x
    x /= 2
    assert alias.tolist() == [-3, 3]


def check_zero_grad_keeps_tensors_only_in_recipe():
    external_globals["layer"] = layer = torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    torch.optim.Adam(layer.parameters()).zero_grad()
    assert layer.bias.grad == 0
    exec("layer.zero_grad()", external_globals)
    assert layer.bias.grad is None


def check_byte_masks():
    x, mask = torch.tensor([1.0, 2.0]), torch.tensor([1, 0], dtype=torch.uint8)
    assert x.masked_fill(mask, 0).tolist() == x.masked_fill(mask=mask, value=0).tolist() == [0, 2]
    assert torch.masked_select(x, 1 - (x > 1)).tolist() == x.masked_select(mask).tolist() == [1]


def check_residuals_in_place():
    conv, source = torch.nn.Conv1d(2, 2, 1), torch.randn(1, 3, 2, requires_grad=True)
    for layer in (lambda x: (x * 1).transpose(1, 2), lambda x: x.transpose(1, 2).relu()):
        expected = torch.autograd.grad((layer(source) + conv(layer(source))).sum(), source)
        x = alias = layer(source)
        x += conv(x)
        torch.testing.assert_close(torch.autograd.grad(alias.sum(), source), expected)


def check_results_of_arithmetic_have_views():
    source = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    flat = (source.t() ** 2).sqrt().view(-1)
    flat.backward(torch.arange(4.0))
    assert (flat.tolist(), source.grad.tolist()) == ([1, 3, 2, 4], [[0, 2], [1, 3]])
    doubled = source.detach().t() * 2
    doubled.view(-1)[1] = 0
    assert doubled.tolist() == [[2, 0], [4, 8]]

    @torch.jit.ignore
    def flatten(x):
        return (x.t() * 2).view(-1)

    assert flatten(source).tolist() == [2, 6, 4, 8]
    assert np.zeros(1, "f8").view(dtype="f4").shape == (2,)
    with pytest.raises(RuntimeError, match="view size"):
        source.t().view(-1)


def check_removed_linear_algebra_and_real_spectra():
    matrix, right = torch.tensor([[2.0, 1], [1, 3]]), torch.tensor([[1.0], [2]])
    for solve in (torch.gesv, torch.solve):
        torch.testing.assert_close(matrix @ solve(right, matrix)[0], right)
    values, vectors = torch.symeig(matrix, eigenvectors=True)
    torch.testing.assert_close(matrix @ vectors, vectors * values)
    assert torch.stft(torch.ones(16), 8).shape == (5, 9, 2)


def check_lengths_on_another_device():
    class OtherDeviceTensor(torch.Tensor):
        def cpu(self):
            return torch.tensor([2, 1])

    lengths = torch.empty(2, dtype=torch.long, device="meta").as_subclass(OtherDeviceTensor)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 1), lengths)
    assert packed.batch_sizes.tolist() == [2, 1]


class FakeGpuTensor(torch.Tensor):
    """Like a CUDA tensor in the current torch, this tensor rejects CPU operands."""

    is_cuda, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if type(args[0]) is torch.Tensor:
            raise RuntimeError("on another device")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


def check_cpu_tensor_accepts_gpu_operands_only_in_recipe():
    external_globals["x"] = x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    external_globals["ids"] = ids = torch.tensor([1]).as_subclass(FakeGpuTensor)
    assert (x[ids].tolist(), x[:, ids].tolist()) == ([[3, 4]], [[2], [4]])
    x[0, ids] += 4
    assert (x / torch.tensor(2).as_subclass(FakeGpuTensor)).tolist() == [[0.5, 3], [1.5, 2]]
    with pytest.raises(RuntimeError, match="another device"):
        eval("x[ids]", external_globals)


def check_torchscript_and_fx_accept_wrapped_functions():
    def halve(x):
        return torch.div(x, 2) + torch.full([1], 1).masked_fill(x > 9, 0)

    class Packing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(1, 1, 1)

        def forward(self, x, lengths):
            return torch.nn.utils.rnn.pack_padded_sequence(self.conv(x), lengths).data

    is_compiled = "script" in vars(torch.jit)  # Since torch 2.16 the function runs eagerly.
    assert torch.jit.script(halve)(torch.tensor([3])).tolist() == [2.5 if is_compiled else 2]
    inputs, model = (torch.ones(2, 1, 3), torch.tensor([2])), Packing()
    torch.testing.assert_close(torch.jit.script(model)(*inputs), model(*inputs))
    assert torch.fx.symbolic_trace(lambda x: torch.div(x, 2))(torch.ones(1)) == 0.5
    exec("def third(x): return torch.div(x, 3) + x / 3 + x // 3", external_globals)
    compiled = torch.compile(external_globals["third"], backend="eager", fullgraph=True)
    assert compiled(torch.tensor([6.0])) == 6


def check_saved_arguments_load():
    torch.save({"args": Namespace(lr=1)}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["args"].lr == 1


def check_chainers_functions():
    x = chainer.Variable(np.arange(6, dtype="f").reshape(2, 3))
    F.sum(joined := F.concat(x, axis=0)).backward()
    assert joined.array.tolist() == [*range(6)] and (x.grad == 1).all()
    assert F.pad_sequence(x).shape == (2, 3)
    p = np.array([[0.1, 0.9], [0.7, 0.3]], "f")
    for labels in (np.array([1, 0]), chainer.Variable(np.array([[1, 0]]))):
        log_prob = chainer.distributions.Categorical(p).log_prob(labels)
        assert np.allclose(log_prob.array, np.log([0.9, 0.7]))


def check_threads_inherit_reporter_unless_they_have_their_own():
    def run_trainer(name, observation):
        with chainer.Reporter().scope(observation):
            barrier.wait()
            with ThreadPoolExecutor(1) as replicas:
                replicas.submit(chainer.report, {name: 1}).result()
            barrier.wait()

    barrier, observations = threading.Barrier(2), {"a": {}, "b": {}}
    with chainer.Reporter().scope(main := {}), ThreadPoolExecutor(2) as pool:
        list(pool.map(run_trainer, observations, observations.values()))
    assert (main, observations) == ({}, {"a": {"a": 1}, "b": {"b": 1}})


if __name__ == "__main__":
    outcomes = {}
    for name, check in [*globals().items()]:
        if name.startswith("check_") and check.__module__ == __name__:
            try:
                outcomes[name] = check()
            except BaseException:
                outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
