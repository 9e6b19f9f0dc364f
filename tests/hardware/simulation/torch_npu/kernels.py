"""Registers a device named npu whose bytes live in host memory and whose kernels are the CPU's.

Like the hardware, it refuses float64, channels_last, and CPU tensors mixed with its own. It relies on private torch
interfaces.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .chip import chip

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKE_CPU_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
LACK_BFLOAT16 = {"aten::sort", "aten::kthvalue"}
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


def _saturate(host):
    if chip.is_old and host.is_floating_point() and not host.isfinite().all():
        chip.overflowed = True
        host.nan_to_num_()


def _run(op, *args, **kwargs):
    name = op._schema.name
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name not in TAKE_CPU_INDICES and any(tensor.device.type == "cpu" and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, found npu and cpu in {op}")
    if name in LACK_BFLOAT16 and tensors[0].dtype == torch.bfloat16:
        raise RuntimeError(f"{op} has no bfloat16 kernel on the NPU")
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
    if torch.Tag.nondeterministic_seeded in op.tags:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(chip.generator.get_state())
            result = op(*args, **kwargs)
            chip.generator.set_state(torch.get_rng_state())
    else:
        result = op(*args, **kwargs)
    for tensor, host in originals.values():
        if tensor.shape != host.shape:  # an out= argument that the kernel resized
            _point(tensor, host)
    return tree_map(up, result)


def _empty(size, dtype=None, memory_format=None, **_):
    if memory_format == torch.channels_last:
        raise RuntimeError("the NPU has no channels_last layout")
    return _to_device(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    host = torch.empty_strided(size, stride, dtype=dtype)
    if not host.is_contiguous() and host.dim() == 4 and host.is_contiguous(memory_format=torch.channels_last):
        raise RuntimeError("the NPU has no channels_last layout")
    return _to_device(host)


def _copy(source, target, non_blocking=False):
    host = _to_host(target).copy_(_to_host(source))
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


def install(backend_module):
    _setup_privateuseone_for_python_backend("npu", backend_module=backend_module)
    every, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([every, ops])
    every.fallback(_run, "PrivateUse1")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy, "resize_": _resize}
    own |= {name: functools.partial(_find(name).redispatch, CPU_KEYS) for name in METADATA_ONLY}
    # A composite kernel would win over the fallback for these.
    own |= {name: functools.partial(_run, _find(name)) for name in ("convolution", "convolution_backward")}
    for name, kernel in own.items():
        ops.impl(name, kernel, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, lowers in {"conv2d": True, "linear": True, "matmul": True, "cross_entropy_loss": False}.items():
        ops.impl(name, functools.partial(_autocast, _find(name), lowers), "AutocastPrivateUse1")
    _serve_storages_from_the_host()
