"""A recipe's uses of TorchScript, on a torch that has removed it."""

import copy
import io

import pytest
import torch
from torch import jit

pytestmark = pytest.mark.skipif("script" in vars(jit), reason="this torch has TorchScript")


@pytest.fixture(autouse=True)
def patch_torch(enabled):
    import chainer  # noqa: F401 - Its import applies the patches of torch.


def test_decorated_functions_and_classes_run():
    from torch.jit import script

    @script
    class Scale:
        factor = 2

    @script
    def double(x):
        return jit.wait(jit.fork(torch.mul, x, other=jit.annotate(int, Scale().factor)))

    assert double(torch.ones(1)) == jit.trace(func=double, example_inputs=())(torch.ones(1)) == 2


@pytest.mark.parametrize("compiler", ["script", "trace", "trace_module", "freeze"])
def test_compiled_module_keeps_results_gradients_and_keys(compiler):
    model, x = torch.nn.Linear(2, 1), torch.ones(2)
    compiled = getattr(jit, compiler)(copy.deepcopy(model), x)
    compiled(x).backward()
    assert compiled(x) == model(x) and compiled.weight.grad.tolist() == [[1, 1]]
    assert list(compiled.state_dict()) == ["weight", "bias"]
    assert jit.trace(model.forward, x)(x) == model(x)
    torch.save(compiled, io.BytesIO())


def test_script_module_subclass_runs_eagerly():
    class Cell(jit.ScriptModule):
        __constants__ = ("size",)

        def __init__(self):
            super().__init__()
            self.size, self.scale = 2, jit.Attribute(3.0, float)
            self.weight = torch.nn.Parameter(torch.ones(2))

        @jit.script_method
        def forward(self, x):
            return self.shift(x * self.weight * self.scale)

        @jit.ignore
        def shift(self, x):
            return x + self.size

    class Layer(Cell):
        @jit.export
        def compute_sum(self, x):
            return self(x).sum()

    layer = copy.deepcopy(Layer())
    layer.compute_sum(torch.ones(2)).backward()
    assert layer(torch.ones(2)).tolist() == [5, 5] and layer.weight.grad.tolist() == [3, 3]
    assert list(layer.state_dict()) == ["weight"]
    with pytest.raises(NotImplementedError, match="cannot save TorchScript"):
        layer.save("unused.pt")


def test_script_unwraps_attributes_of_submodules():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].scale = jit.Attribute(3.0, float)
    assert jit.script(model)[0].scale == 3


def test_saving_raises_and_leaves_existing_file(tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    model, function = jit.script(torch.nn.Identity()), jit.script(lambda x: x)
    for save in (model.save, function.save, lambda path: jit.save(model, path)):
        with pytest.raises(NotImplementedError, match=r"cannot save TorchScript.*state_dict"):
            save(path)
    assert path.read_text() == "old"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_existing_torchscript_file_loads():
    model, file = torch.nn.Linear(2, 1), io.BytesIO()
    jit._serialization.save(jit._trace.trace(model, torch.ones(2)), file)
    assert jit.load(io.BytesIO(file.getvalue()))(torch.ones(2)) == model(torch.ones(2))
