import pytest

from chainer_compat import ShufflingEnabler, torch_resume, torch_snapshot
from tests.training.recipe import make_loader, make_trainer


class CountingIterator:
    call_count = 0

    def start_shuffle(self):
        self.call_count += 1


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: [x], lambda x: {"main": x}, lambda x: [{"main": x}], lambda x: (x,)],
)
def test_enabler_accepts_loaders_alone_or_in_containers(wrap):
    loader = make_loader(range(20))
    enabler = ShufflingEnabler(wrap(loader))
    assert [loader.next()[0] for _ in range(20)] == [*range(20)]
    enabler(None)
    shuffled = [loader.next()[0] for _ in range(20)]
    assert shuffled != sorted(shuffled) == [*range(20)]


def test_enabler_rejects_object_without_start_shuffle():
    with pytest.raises(TypeError, match="start_shuffle"):
        ShufflingEnabler(["main"])


def test_stateless_iterator_gets_one_start_shuffle_call_per_run(tmp_path):
    def count_calls(resume=None, epochs=4):
        trainer, iterator = make_trainer(tmp_path, epochs, accum_grad=1), CountingIterator()
        if resume:
            torch_resume(tmp_path / resume, trainer)
        trainer.extend(ShufflingEnabler([iterator]), trigger=(2, "epoch"))
        trainer.extend(torch_snapshot())
        trainer.run()
        return iterator.call_count

    assert count_calls() == 1
    assert count_calls("snapshot.ep.3", epochs=3) == 1
    assert count_calls("snapshot.ep.1", epochs=1) == 0


def test_enabler_added_mid_epoch_shuffles_from_next_epoch(tmp_path):
    first = make_trainer(tmp_path, epochs=3, accum_grad=1, batches=20)
    first.extend(torch_snapshot(filename="middle"), trigger=(50, "iteration"))
    first.run()
    trainer = make_trainer(tmp_path, epochs=4, accum_grad=1, batches=20)
    torch_resume(tmp_path / "middle", trainer)
    trainer.extend(ShufflingEnabler(trainer.updater.get_iterator("main")), trigger=(2, "epoch"))
    trainer.run()
    rest, next_epoch = trainer.updater.seen[:10], trainer.updater.seen[10:]
    assert rest == [*range(10, 20)]
    assert next_epoch != sorted(next_epoch) == [*range(20)]


def test_extended_run_stays_sorted_when_trigger_is_at_last_epoch(tmp_path):
    def train(epochs, resume=None):
        trainer = make_trainer(tmp_path, epochs, accum_grad=1, batches=20)
        enabler = ShufflingEnabler(trainer.updater.get_iterator("main"))
        trainer.extend(enabler, trigger=(epochs, "epoch"))
        if resume:
            torch_resume(resume, trainer)
        trainer.run()
        assert enabler.set
        torch_snapshot()(trainer)
        return trainer.updater.seen

    train(1)
    assert train(3, tmp_path / "snapshot.ep.1") == [*range(20)] * 2
