"""ESPnet's unedited trainers prefetch without workers, with unchanged results."""

import re
import shutil

from tests.legacy import recipes

# A model module that makes the prefetching observable, and independent of timing and the machine.
_PROBE = """
import time
from chainer_compat.loader.workers import prefetcher
from espnet.nets.pytorch_backend.e2e_asr import E2E
from espnet.utils.dataset import ChainerDataLoader, TransformDataset

prefetcher.count_usable_cpus = lambda: {cpu_count}
fetch_batch = prefetcher.Prefetcher.fetch_batch

def fetch_when_ready(self, *args):
    self.loading_seconds = 1e9
    while not self._get_ready_process():
        time.sleep(0.01)
    result = fetch_batch(self, *args)
    print("\\nprefetch:", "miss" if result is None else "hit", flush=True)
    return result

prefetcher.Prefetcher.fetch_batch = fetch_when_ready
own_loader = ChainerDataLoader(dataset=TransformDataset([[]] * 20, len), num_workers=0)
assert own_loader._cursor.pool.prefetcher is None
"""


def train_with_cpus(espnet, output_directory, cpu_count, options):
    """Return the numbers of prefetch hits and misses."""
    options += (
        f" --model-module prefetch_probe_{cpu_count}:E2E --preprocess-conf {{data}}/specaug.yaml"
        " --num-save-attention 0 --num-save-ctc 0 --report-interval-iters 2"
    )
    outcomes = re.findall(r"prefetch: (\w+)", espnet.train("asr_rnn", output_directory, options))
    return outcomes.count("hit"), outcomes.count("miss")


def test_trainer_prefetches_with_same_results_and_exact_resume(espnet, corpora, tmp_path):
    for cpu_count in (1, 2):
        (corpora / f"prefetch_probe_{cpu_count}.py").write_text(_PROBE.format(cpu_count=cpu_count))
    options = "--sortagrad 1"
    assert train_with_cpus(espnet, tmp_path / "in_process", 1, options) == (0, 0)
    expected = recipes.read_results(tmp_path / "in_process")

    hit_count, miss_count = train_with_cpus(espnet, tmp_path / "prefetched", 2, options)
    assert hit_count + miss_count == 3 * (5 + 2)  # Epochs of training and validation batches.
    assert miss_count <= 3  # Each loader's first batch, and the first shuffled one.
    assert recipes.read_results(tmp_path / "prefetched") == expected

    resumed = shutil.copytree(tmp_path / "in_process", tmp_path / "resumed")
    for path in recipes.list_snapshots(resumed)[1:]:
        path.unlink()
    options += f" --resume {resumed}/snapshot.ep.1"
    assert train_with_cpus(espnet, resumed, 2, options) == (12, 2)
    assert recipes.read_results(resumed) == expected
