"""Registers a device named npu whose bytes live in host memory and whose kernels are the CPU's.

Like the hardware, it refuses float64, channels_last, and CPU tensors mixed with its own. It notes each call that
would make the host wait. It relies on private torch interfaces.
"""

import functools
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .chip import chip

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKE_CPU_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
LACK_BFLOAT16 = {"aten::sort", "aten::kthvalue"}
# Their answer, or its shape, has to reach the host.
READ_BACK = {f"aten::{name}" for name in ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2")}
METADATA_ONLY = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
)
_libraries = []  # their kernels last only as long as they do


def _alias(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias._owner = storage
    return alias


def _point(tensor, at):
    """Makes `tensor` a view of the bytes of `at`, which is on the other device."""
    storage = _alias(at.untyped_storage(), tensor.device)
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEYS, tensor, storage, at.storage_offset(), at.shape, at.stride()
    )
    return tensor


def _to_device(host):
    if host.dtype == torch.float64 or (chip.is_old and host.dtype == torch.bfloat16):
        raise RuntimeError(f"this NPU has no {host.dtype}")
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _to_host(tensor):
    if tensor.device.type != "npu":
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _point(torch.empty(0, dtype=tensor.dtype), tensor)


def note_wait(waits, what):
    if chip.recording is not None:
        raise RuntimeError(f"{what} is not permitted while a graph is recorded")
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_globals["__name__"].startswith(("runner", "tests")):
        frame = frame.f_back
    waits.append(f"{what} at {frame.f_globals['__name__']}:{frame.f_lineno}")


def _saturate(host):
    if chip.is_old and host.is_floating_point() and not host.isfinite().all():
        chip.overflowed = True
        host.nan_to_num_()


def _kernel(op, *args, **kwargs):
    if fault := chip.faults.get(op._schema.name):
        return fault(op, *args, **kwargs)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(chip.generator.get_state())
        result = op(*args, **kwargs)
        chip.generator.set_state(torch.get_rng_state())
    return result


def _launch(kernel, args, kwargs):
    return kernel(*args, **kwargs) if chip.recording is None else chip.recording.add(kernel, args, kwargs)


def _fused_sgd(op, *args, found_inf=None, **settings):
    if not chip.like_cuda:
        if not settings["momentum"]:
            raise RuntimeError("momentum must be positive")
        if found_inf is not None:
            note_wait(chip.syncs, "found_inf")
    _run(op, *args, found_inf=found_inf, **settings)


def _fused_adamw(op, *args, found_inf=None, **settings):
    """Ascend's steps whether or not the gradients have overflowed."""
    _run(op, *args, found_inf=found_inf if chip.like_cuda else None, **settings)


def _run(op, *args, **kwargs):
    name = op._schema.name
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name not in TAKE_CPU_INDICES and any(tensor.device.type == "cpu" and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, found npu and cpu in {op}")
    if name in LACK_BFLOAT16 and tensors[0].dtype == torch.bfloat16:
        raise RuntimeError(f"{op} has no bfloat16 kernel on the NPU")
    if name in READ_BACK:
        note_wait(chip.syncs, name)
    originals = {}

    def down(value):
        if isinstance(value, torch.Tensor) and value.device.type == "npu":
            host = _to_host(value)
            originals[id(host)] = (value, host)
            return host
        return CPU if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        _saturate(value)
        return originals[id(value)][0] if id(value) in originals else _to_device(value)

    args, kwargs = tree_map(down, (args, kwargs))
    if chip.recording is not None:  # a kernel is given the value of a CPU tensor, and not its address
        args, kwargs = tree_map_only(torch.Tensor, lambda it: it if id(it) in originals else it.clone(), (args, kwargs))
    result = _launch(functools.partial(_kernel, op), args, kwargs)
    for tensor, host in originals.values():
        if tensor.shape != host.shape:  # an out= argument that the kernel resized
            _point(tensor, host)
    return tree_map(up, result)


def _empty(size, dtype=None, memory_format=None, **_):
    if memory_format == torch.channels_last and not chip.like_cuda:
        raise RuntimeError("the NPU has no channels_last layout")
    return _to_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    host = torch.empty_strided(size, stride, dtype=dtype)
    is_channels_last = host.dim() == 4 and host.is_contiguous(memory_format=torch.channels_last)
    if is_channels_last and not host.is_contiguous() and not chip.like_cuda:
        raise RuntimeError("the NPU has no channels_last layout")
    return _to_device(host)


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        note_wait(chip.syncs, "a copy to the host")
    elif source.is_cpu and not (non_blocking and getattr(source.untyped_storage(), "is_page_locked", False)):
        note_wait(chip.blocking_copies, "a copy from the host")
    host = _launch(torch.Tensor.copy_, (_to_host(target), _to_host(source)), {})
    if source.device == target.device and source.dtype != target.dtype:
        _saturate(host)
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tuple(tensor.shape):
        _point(tensor, _to_host(tensor).clone().resize_(size))
    return tensor


def _autocast(op, lowers, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if lowers else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        cast = [arg.to(dtype) if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg for arg in args]
        return op(*cast, **kwargs)


def _find(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _serve_storages_from_the_host():
    """Python cannot register an allocator, and deepcopy would crash allocating a bare npu storage."""
    clone = torch.UntypedStorage.clone

    def clone_on_host(storage):
        return _alias(clone(_alias(storage, CPU)), storage.device) if storage.device.type == "npu" else clone(storage)

    torch.UntypedStorage.clone = clone_on_host


def _pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().is_page_locked = True
    return copy


def _linear_backward(inputs, gradient, weight, wanted):
    rows = gradient.reshape(-1, gradient.shape[-1])
    gradients = gradient @ weight, rows.T @ inputs.reshape(-1, inputs.shape[-1]), rows.sum(0)
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _matmul_gradients(gradient, left, right):
    rows, columns = left if left.dim() > 1 else left[None], right if right.dim() > 1 else right[:, None]
    gradient = gradient.reshape((rows @ columns).shape)
    gradients = (gradient @ columns.mT).sum_to_size(rows.shape), (rows.mT @ gradient).sum_to_size(columns.shape)
    return gradients[0].reshape(left.shape), gradients[1].reshape(right.shape)


def _matmul_backward(gradient, left, right, wanted):
    gradients = _launch(_matmul_gradients, list(map(_to_host, (gradient, left, right))), {})
    return tuple(_to_device(each) if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def install(backend_module):
    _setup_privateuseone_for_python_backend("npu", backend_module=backend_module)
    every, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([every, ops])
    every.fallback(_run, "PrivateUse1")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy, "resize_": _resize}
    own |= {name: functools.partial(_find(name).redispatch, CPU_KEYS) for name in METADATA_ONLY}
    # A composite kernel would win over the fallback for these.
    own |= {name: functools.partial(_run, _find(name)) for name in ("convolution", "convolution_backward")}
    # The NPU has its own matmul and MPS its own linear, so a trace on the device sees those whole.
    own |= {name: functools.partial(_run, _find(name)) for name in ("linear", "matmul")}
    own |= {"linear_backward": _linear_backward, "matmul_backward": _matmul_backward}
    for name, kernel in {"_fused_sgd_": _fused_sgd, "_fused_adamw_": _fused_adamw}.items():
        own[name] = functools.partial(kernel, _find(name))
    torch.Tensor.pin_memory, torch.Tensor.record_stream = _pinned, lambda tensor, stream: None
    for name, kernel in own.items():
        ops.impl(name, kernel, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, lowers in {"conv2d": True, "linear": True, "matmul": True, "cross_entropy_loss": False}.items():
        ops.impl(name, functools.partial(_autocast, _find(name), lowers), "AutocastPrivateUse1")
    _serve_storages_from_the_host()
