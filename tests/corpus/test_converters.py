import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chainer_compat
from chainer_compat import LoadInputsAndTargets, PadConverter, TransformDataset
from chainer_compat.core.batch_memory import allocator
from chainer_compat.corpus import CorpusError
from chainer_compat.corpus.padding import PaddedRows
from tests.corpora import FORMATS, write_corpus, write_items
from tests.corpus.support import (
    assert_same,
    load_espnet_converters,
    make_espnet_converter,
    make_espnet_reader,
    make_matrix,
    make_task_batch,
    make_utterance,
)
from tests.preprocess.support import ESPNET_SPEC_AUGMENT


@pytest.fixture(autouse=True, scope="module")
def dirty_buffers():
    """Allocate memory that contains stale data, as a worker's shared memory does."""
    token = allocator.set(lambda size: np.full(size, 0x55, np.uint8))
    yield
    allocator.reset(token)


@pytest.fixture
def batch(tmp_path):
    return list(write_corpus(tmp_path, "compressed ark", 6, (9, 30), 5).items())


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    input_dtype=st.sampled_from(["f2", "f4", "f8", "i2", "i8", "c8", "c16"]),
    factor=st.integers(1, 4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    paired=st.booleans(),
)
def test_pad_converter_matches_espnet(lengths, input_dtype, factor, dtype, paired):
    scale = 100 / 3 + 1j if input_dtype[0] == "c" else 100 / 3
    xs = [(make_matrix(n, 3, n).astype("f8") * scale).astype(input_dtype) for n in lengths]
    ys = [np.arange(9 - n) for n in lengths]
    ys = [(y, y + 1) for y in ys] if paired else ys
    expected = make_espnet_converter(factor, dtype)([(xs, ys)])
    assert_same(PadConverter(factor, dtype)([(xs, ys)]), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_fused_read_equals_separate_read_and_convert(tmp_path, format):
    batch = list(write_corpus(tmp_path, format, 6, (9, 30), 5).items())
    batch[0][1]["output"][0]["tokenid"] = ""
    batch[1][1]["input"][0]["shape"] = [2, 99]
    del batch[2][1]["input"][0]["shape"]
    for converter in (PadConverter(), PadConverter(3, torch.float16)):
        expected = converter([LoadInputsAndTargets()(batch)])
        for load in (LoadInputsAndTargets(), LoadInputsAndTargets(keep_all_data_on_mem=True)):
            for _ in range(2):
                padded = converter.load_and_convert(load, batch)
                assert_same(padded, expected)
                padded[0].zero_()


@pytest.mark.parametrize("dtypes", [("f8", "i2"), ("c8", "c8"), ("f4", "c16")])
def test_fused_read_handles_mixed_dtypes_and_targets_in_files(tmp_path, dtypes):
    arrays = {f"u{n}": make_matrix(5 + n).astype(dtype) for n, dtype in enumerate(dtypes)}
    inputs = write_items(tmp_path / "x", "npy", arrays)
    labels = {key: np.arange(len(x), dtype=np.int32) for key, x in arrays.items()}
    outputs = write_items(tmp_path / "y", "HDF5", labels, "target1")
    batch = [(key, {"input": [inputs[key]], "output": [outputs[key]]}) for key in arrays]
    load, converter = LoadInputsAndTargets(), PadConverter()
    assert_same(converter.load_and_convert(load, batch), converter([load(batch)]))


def double_arrays(xs, uttids=None):
    return [x * 2 for x in xs]


class CallOverride(LoadInputsAndTargets):
    def __call__(self, batch):
        xs, ys = super().__call__(batch)
        return double_arrays(xs), ys


class ReaderOverride(LoadInputsAndTargets):
    def _get_from_loader(self, filepath, filetype):
        return super()._get_from_loader(filepath, filetype) * 2


class CreateBatchOverride(LoadInputsAndTargets):
    def _create_batch_asr(self, xs, ys, uttids):
        return super()._create_batch_asr({"input1": double_arrays(xs["input1"])}, ys, uttids)


class ConverterOverride(PadConverter):
    def __call__(self, batch):
        return super().__call__([(double_arrays(batch[0][0]), batch[0][1])])


def make_patched_reader(**attributes):
    load = LoadInputsAndTargets()
    vars(load).update(attributes)
    return load


@pytest.mark.parametrize(
    ("converter", "load"),
    [
        (PadConverter(), CallOverride()),
        (PadConverter(), ReaderOverride()),
        (PadConverter(), CreateBatchOverride()),
        (PadConverter(), make_patched_reader(preprocessing=double_arrays)),
        (PadConverter(), make_patched_reader(_get_from_loader=ReaderOverride()._get_from_loader)),
        (PadConverter(), lambda batch: CallOverride()(batch)),
        (ConverterOverride(), LoadInputsAndTargets()),
    ],
)
def test_fused_read_calls_overrides(batch, converter, load):
    xs, *rest = PadConverter().load_and_convert(LoadInputsAndTargets(), batch)
    assert_same(converter.load_and_convert(load, batch), (xs * 2, *rest))


def test_fused_read_calls_method_patched_onto_class(batch, monkeypatch):
    monkeypatch.setattr(LoadInputsAndTargets, "_get_from_loader", lambda *_, **__: make_matrix())
    xs, _, _ = PadConverter().load_and_convert(LoadInputsAndTargets(), batch)
    assert_same(xs[0].numpy(), make_matrix())


def test_converter_moves_tensors_to_device():
    padded = PadConverter()([([make_matrix()], [np.arange(3)])], torch.device("meta"))
    assert [tensor.device.type for tensor in padded] == ["meta"] * 3


def test_mismatched_feature_widths_raise(tmp_path):
    items = write_items(
        tmp_path / "x", "plain ark", {"wide": make_matrix(9), "thin": make_matrix(5, 1)}
    )
    batch = [make_utterance(item["feat"], uttid=key) for key, item in items.items()]
    with pytest.raises(CorpusError, match=r"thin.*\(5, 1\).*\(9, 5\).*wide"):
        PadConverter().load_and_convert(LoadInputsAndTargets(), batch)


@pytest.mark.parametrize(
    "invalid_batch", [[], [([], [])], [([make_matrix()],) * 3], [([make_matrix()], [[1], [2]])]]
)
def test_pad_converter_rejects_malformed_minibatch(invalid_batch):
    with pytest.raises(ValueError, match=r"batch|one input"):
        PadConverter()(invalid_batch)


# Converter name, ESPnet's trainer and class suffix, arguments, stream counts and reader options.
TASKS = [
    ("STConverter", "st", "", (1, torch.float16, True), (1, 2), {}),
    ("STConverter", "st", "", (), (1, 2), {}),
    ("MTConverter", "mt", "", (), (0, 2), {"mode": "mt"}),
    ("TTSConverter", "tts", "", (), (1, 1), {"mode": "tts"}),
    ("TTSConverter", "tts", "", (), (2, 1), {"mode": "tts", "use_second_target": True}),
    ("TTSConverter", "tts", "", (), (1, 1), {"mode": "tts", "use_speaker_embedding": True}),
    ("VCConverter", "vc", "", (), (1, 1), {"mode": "vc"}),
    ("VCConverter", "vc", "", (), (1, 1), {"mode": "vc", "use_speaker_embedding": True}),
    ("MultiSpeakerConverter", "asr_mix", "", (), (1, 2), {}),
    ("MultiSpeakerConverter", "asr_mix", "", (2, torch.float64, 3), (1, 3), {}),
    ("MultiEncoderConverter", "asr", "MulEnc", (), (2, 1), {}),
    ("MultiEncoderConverter", "asr", "MulEnc", ([1, 3, 2], torch.float16), (3, 1), {}),
]


@pytest.mark.parametrize(("name", "task", "suffix", "arguments", "streams", "options"), TASKS)
def test_task_converter_matches_espnet(tmp_path, name, task, suffix, arguments, streams, options):
    batch = make_task_batch(tmp_path, *streams, **options)
    original = getattr(load_espnet_converters(task), f"CustomConverter{suffix}")(*arguments)
    expected = original([make_espnet_reader(**options)(batch)])
    converter, load = getattr(chainer_compat, name)(*arguments), LoadInputsAndTargets(**options)
    assert_same(converter([load(batch)]), expected)
    assert_same(converter.load_and_convert(load, batch), expected)


@given(lengths=st.lists(st.integers(0, 6), min_size=1, max_size=4))
def test_stop_labels_match_espnet_for_any_lengths(lengths):
    speech = [make_matrix(n, 2) for n in lengths]
    minibatch = [([np.arange(3)] * len(speech), speech, None, None)]
    expected = load_espnet_converters("tts").CustomConverter()(minibatch)
    assert_same(chainer_compat.TTSConverter()(minibatch), expected)


def test_mismatched_speaker_embedding_sizes_raise():
    features = [make_matrix(), make_matrix()]
    with pytest.raises(ValueError, match=r"embeddings differ in size: \[3, 4\]"):
        chainer_compat.VCConverter()([(features, features, [np.ones(4), np.ones(3)], None)])


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        ESPNET_SPEC_AUGMENT,
        [{"type": "delta"}, *ESPNET_SPEC_AUGMENT],
        [*ESPNET_SPEC_AUGMENT, {"type": "delta"}, {"type": "utterance_cmvn"}],
    ],
)
def test_trainer_lambda_gives_equal_batch_with_one_allocation(tmp_path, steps, train):
    batch = list(write_corpus(tmp_path, "compressed ark", 5, (60, 90), 40).items())
    converter = PadConverter()
    load_tr = LoadInputsAndTargets("asr", {"process": steps}, preprocess_args={"train": train})
    dataset = TransformDataset([batch], lambda data: converter([load_tr(data)]))
    sizes, results = [], []

    def record_allocation(size):
        sizes.append(size)
        return np.full(size, 0x55, np.uint8)

    for get_batch in (lambda: converter([load_tr(batch)]), lambda: dataset[0]):
        random.seed(0), np.random.seed(0), sizes.clear()
        token = allocator.set(record_allocation)
        results.append(get_batch())
        allocator.reset(token)
    assert_same(*results)
    assert sum(size > 10_000 for size in sizes) == 1
    assert isinstance(load_tr.read_for_padding(batch)[0], PaddedRows)


def test_transform_dataset_fuses_only_exact_trainer_lambda():
    class Fused:
        def __call__(self, batch):
            return "called"

        def load_and_convert(self, load, data):
            return "fused"

    converter, load = Fused(), str
    assert TransformDataset([1], lambda data: converter([load(data)]))[0] == "fused"
    for other in (
        lambda data: converter([load(data), 1]),
        lambda data: converter(load(data)),
        lambda data: converter([load(-data)]),
        lambda data: converter([converter(data)]),
    ):
        assert TransformDataset([1], other)[0] == "called"
