"""Two fake GPUs on the CPU: torch's replicas of the model, each in its own thread."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch


def install_fake_gpus():
    for cls in (torch.Tensor, torch.nn.Module):
        cls.to = _redirect_to_cpu(cls.to)
        cls.cuda = lambda self, *_, **__: self
    replication = sys.modules["torch.nn.parallel.replicate"]
    replication._get_device_index = lambda device, _: device
    replication._broadcast_coalesced_reshape = _clone_per_device
    torch.nn.DataParallel.forward = lambda self, *args, **kwargs: _run_replicas(
        self.module, args, kwargs
    )
    for name, module in [*sys.modules.items()]:
        if name.startswith("espnet.") and "data_parallel" in vars(module):
            module.data_parallel = lambda model, args, _: _run_replicas(model, args, {})


def _redirect_to_cpu(to):
    def map_device(value):
        return "cpu" if isinstance(value, str | torch.device) else value

    return lambda self, *args, **kwargs: to(
        self, *map(map_device, args), **{key: map_device(value) for key, value in kwargs.items()}
    )


def _clone_per_device(tensors, devices, detach=False):
    return [[tensor.clone() for tensor in tensors] for _ in devices]


def _run_replicas(model, inputs, kwargs):
    def forward(replica, index):
        def get_shard(x):
            return x.chunk(2)[index] if torch.is_tensor(x) else x

        with torch.set_grad_enabled(is_training):
            return replica(
                *map(get_shard, inputs), **{key: get_shard(x) for key, x in kwargs.items()}
            )

    is_training, batch_size = torch.is_grad_enabled(), len([*inputs, *kwargs.values()][0])
    replicas = torch.nn.parallel.replicate(model, range(min(batch_size, 2)))
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(forward, replicas, (0, 1)))
    if torch.is_tensor(outputs[0]):
        return torch.hstack(outputs)
    return [torch.hstack(parts) for parts in zip(*outputs, strict=True)]
