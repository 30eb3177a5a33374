from torch.utils.data import ConcatDataset, Subset

from chainer_compat import TransformDataset
from chainer_compat.core.dataset_digest import compute_dataset_digest


def make_batches(ids, batch_size, directory="a", tokens="1 2"):
    output = [{"tokenid": tokens}]
    pairs = [
        (uttid, {"input": [{"feat": f"{directory}/{uttid}"}], "output": output}) for uttid in ids
    ]
    return [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]


IDS = [f"utt{number}" for number in range(500)]


def test_digest_ignores_wrappers_batching_and_paths(enabled):
    from chainer import datasets

    transformed = TransformDataset(make_batches(IDS, 7), len)
    chainer_transformed = datasets.TransformDataset(make_batches(IDS[::-1], 3, "moved"), len)
    sources = [
        transformed,
        chainer_transformed,
        dict(make_batches(IDS, 500)[0]),
        make_batches(IDS + IDS[:2], 4),
        ConcatDataset([make_batches(IDS[:9], 2), TransformDataset(make_batches(IDS[9:], 5), len)]),
        Subset(TransformDataset(make_batches([*IDS, "left out"], 1), len), range(500)),
    ]
    assert len(set(map(compute_dataset_digest, sources))) == 1


def test_digest_changes_with_any_utterance_id():
    changed = [[*IDS[:i], "other", *IDS[i + 1 :]] for i in range(len(IDS))]
    assert (
        len({compute_dataset_digest(make_batches(ids, 3)) for ids in [IDS, *changed]})
        == len(IDS) + 1
    )


def test_digest_changes_with_token_ids():
    assert compute_dataset_digest(make_batches(IDS, 3)) != compute_dataset_digest(
        make_batches(IDS, 3, tokens="4 5")
    )


def test_digest_is_none_without_utterance_ids():
    assert compute_dataset_digest(range(5)) is compute_dataset_digest([9] * 5) is None


def test_digest_matches_value_stored_in_snapshots():
    assert compute_dataset_digest(make_batches(IDS, 3)) == 6049380850558185
