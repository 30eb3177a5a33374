"""torch's optimizers without `torch._dynamo`."""

import subprocess
import sys

from tests.legacy.recipes import RUN_COMMAND

PROGRAM = """
import inspect, random, sys
import chainer, numpy, torch

def train(name):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = getattr(torch.optim, name)([weight], lr=0.1)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        optimizer.zero_grad()
        (weight * torch.rand(2) * random.random() * numpy.random.rand()).sum().backward()
        optimizer.step()
    assert torch.is_grad_enabled()
    return weight.tolist()

results = []
for imports_compiler in (False, True):
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    if imports_compiler:  # An unpatched optimizer imports it at this point.
        import torch._dynamo
    results.append([train(name) for name in ("Adam", "Adadelta", "SGD")])
    exclusion = getattr(inspect.unwrap(torch.optim.Optimizer.zero_grad), "__dynamo_disable")
    step_names = torch.optim.Adam.step.__wrapped__.__code__.co_names
    print("torch._dynamo" in sys.modules, hasattr(exclusion, "_torchdynamo_disable"), end=" ")
    print("graph_break" in step_names)
assert results[0] == results[1]
"""


def test_optimizers_are_patched_until_compiler_is_imported():
    output = subprocess.check_output([*RUN_COMMAND, sys.executable, "-c", PROGRAM], text=True)
    assert output.splitlines() == ["False False False", "True True True"]
