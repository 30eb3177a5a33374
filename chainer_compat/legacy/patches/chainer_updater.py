"""Torch optimizers in `StandardUpdater` and `Trainer`, without `target` or `serialize`.

Chainer's own code sees only the optimizers that have its interface. No attribute is added to the
others, and their state is saved by `chainer_compat.training`.
"""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.legacy.patches.chainer_converters import convert_batch, to_torch_device
from chainer_compat.legacy.patches.chainer_observers import (
    add_updater_observers,
    find_modules,
    is_torch_module,
    is_torch_optimizer,
    list_parameters,
    select_trained_modules,
)
from chainer_compat.legacy.patching import Method, wrap_method


def patch_updater(chainer: Any) -> None:
    training = chainer.training
    wrap_method(training.StandardUpdater, "__init__", _init_updater)
    wrap_method(training.StandardUpdater, "serialize", _serialize_updater)
    wrap_method(training.StandardUpdater, "update_core", _update_parameters)
    wrap_method(training.Trainer, "__init__", _init_trainer)
    wrap_method(training.extensions.FailOnNonNumber, "__call__", _check_finite_parameters)


def _select_with_links(optimizers: dict[str, Any]) -> dict[str, Any]:
    """Return Chainer's optimizers, and torch optimizers whose `target` is a link, as in ESPnet."""
    return {
        name: optimizer
        for name, optimizer in optimizers.items()
        if not is_torch_optimizer(optimizer)
        or hasattr(getattr(optimizer, "target", None), "namedlinks")
    }


def _init_updater(init: Method, updater: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(init).bind(updater, *args, **kwargs)
    optimizer = call.arguments["optimizer"]
    optimizers = optimizer if isinstance(optimizer, dict) else {"main": optimizer}
    call.arguments["optimizer"] = with_links = _select_with_links(optimizers)
    has_torch_devices = bool(optimizers) and not with_links
    if has_torch_devices:
        device = to_torch_device(call.arguments.get("device"))
        input_device = to_torch_device(call.arguments.get("kwargs", {}).pop("input_device", None))
        call.arguments["device"] = None
    init(*call.args, **call.kwargs)
    updater._optimizers = optimizers
    if has_torch_devices:
        updater._device = updater._module_device = device
        updater._input_device = input_device or device
        _move_modules(updater)


def _move_modules(updater: Any) -> None:
    """Move the trained modules to the constructor's `device`; as in Chainer, not between GPUs."""
    if (device := vars(updater).get("_module_device")) is None:
        return
    for optimizer in updater.get_all_optimizers().values():
        parameters = list_parameters(optimizer)
        if misplaced := [p for p in parameters if p.device.type != device.type]:
            for module in select_trained_modules(find_modules(updater), misplaced):
                module.to(device)
            # Loading moves the optimizer's state to each parameter's device.
            optimizer.load_state_dict(optimizer.state_dict())


def _init_trainer(init: Method, trainer: Any, updater: Any, *args: Any, **kwargs: Any) -> None:
    def connect_trainer(_: Any) -> None:
        trainer.updater = updater
        # Modules are looked up when they first report, since a recipe may assign them later.
        trainer.reporter.add_torch_observers = partial(add_updater_observers, updater)
        _move_modules(updater)  # A subclass assigns its modules after `super().__init__`.
        updater.connect_trainer(trainer)

    get_optimizers = partial(_select_with_links, updater.get_all_optimizers())
    proxy = SimpleNamespace(get_all_optimizers=get_optimizers, connect_trainer=connect_trainer)
    init(trainer, proxy, *args, **kwargs)


def _serialize_updater(serialize: Method, updater: Any, serializer: Any) -> None:
    def get_method(owner: Any) -> Method:
        return getattr(owner, "serialize", lambda serializer: None)

    proxy = SimpleNamespace(_iterators=updater._iterators, iteration=updater.iteration)
    proxy._optimizers = {
        name: SimpleNamespace(
            serialize=get_method(optimizer),
            target=SimpleNamespace(serialize=get_method(getattr(optimizer, "target", None))),
        )
        for name, optimizer in updater._optimizers.items()
    }
    serialize(proxy, serializer)
    updater.iteration = proxy.iteration


def _update_parameters(update_core: Method, updater: Any) -> None:
    optimizer = updater._optimizers["main"]
    if not is_torch_optimizer(optimizer) or hasattr(optimizer, "update"):
        update_core(updater)
        return
    iterator, parameters = updater._iterators["main"], list_parameters(optimizer)
    loss_func = _get_loss_function(updater, optimizer)
    device, parameter = updater.input_device, next(iter(parameters), None)
    inputs = convert_batch(iterator.next(), updater.converter, iterator, device, parameter)

    def compute_gradients() -> Any:
        optimizer.zero_grad()
        if isinstance(inputs, dict):
            loss = loss_func(**inputs)
        else:
            loss = loss_func(*inputs) if isinstance(inputs, tuple) else loss_func(inputs)
        if updater.loss_scale is None:
            loss.backward()
        else:
            (loss * updater.loss_scale).backward()
            for gradient in (p.grad for p in parameters if p.grad is not None):
                gradient.div_(updater.loss_scale)
        return loss

    if isinstance(optimizer, get_loaded_torch().optim.LBFGS):  # It evaluates the loss repeatedly.
        optimizer.step(compute_gradients)
    else:
        compute_gradients()
        optimizer.step()


def _get_loss_function(updater: Any, optimizer: Any) -> Any:
    if updater.loss_func is not None:
        return updater.loss_func
    target = getattr(optimizer, "target", None)
    for module in (target, getattr(updater, "model", None)):
        if is_torch_module(module):
            return module
    candidates = dict.fromkeys(filter(is_torch_module, vars(updater).values()))
    if len(modules := select_trained_modules(candidates, list_parameters(optimizer))) != 1:
        raise TypeError(
            f"{type(updater).__name__} needs loss_func, the module or function that returns the "
            f"loss, because {len(modules)} of its attributes are modules that the optimizer trains"
        )
    return modules[0]


def _check_finite_parameters(check: Method, extension: Any, trainer: Any) -> None:
    optimizers = trainer.updater.get_all_optimizers()
    with_links = _select_with_links(optimizers)
    check(extension, SimpleNamespace(updater=SimpleNamespace(get_all_optimizers=with_links.copy)))
    for name in optimizers.keys() - with_links.keys():
        if not all(parameter.isfinite().all() for parameter in list_parameters(optimizers[name])):
            raise RuntimeError(f"the parameters of optimizer {name!r} contain NaN or infinity")
