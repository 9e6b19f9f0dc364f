"""The rules of docs/architecture.md: which way imports point, and where other libraries' private names are used."""

import ast
import graphlib
import inspect
import pkgutil
import re

import pytest
import torch

from tests.support import ROOT

# A module imports only from its own package and from the lines below its own.
LAYERS = [
    "__main__ imagenet report",
    "cli",
    "sweeps",
    "check",
    "modes",
    "run",
    "training",
    "config",
    "sparse tasks optim",
    "data hardware models weights reporting",
    "utils",
    "errors __init__",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
SOURCES = {path.relative_to(ROOT / "runner").with_suffix(""): path for path in (ROOT / "runner").rglob("*.py")}

# Each private name, by the one module that may use it. torch documents its `_foreach` functions, so any may use those.
PRIVATE = {
    "utils/torch_private": [
        *("torch.nn.modules.batchnorm._BatchNorm", "torch.nn.modules.batchnorm._NormBase"),
        *("torch.nn.modules.conv._ConvNd", "torch.utils._python_dispatch", "torch.utils._pytree"),
    ],
    "hardware/base": [f"torch.cpu._is_{kind}_supported" for kind in ("avx512_bf16", "amx_tile", "amx_fp16")],
    "hardware/ascend": ["torch._C", "torch._C._dispatch_has_kernel_for_dispatch_key"],
    "hardware/python_state": [
        f"torch.Tensor.{it}" for it in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")
    ],
    "hardware/ranks": ["torch.distributed.ProcessGroup._get_backend"],
    "hardware/scaling": ["torch._amp_foreach_non_finite_check_and_unscale_"],
    "hardware/cpu_convolutions": ["torch.nn.Conv2d._conv_forward"],
    "sparse/structure/architecture": [
        f"layer.{name}" for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")
    ],
    "sparse/structure/trace": ["operator._schema"],
    "sparse/wrappers/optimizers": [
        f"apex.{name}" for name in ("_amp_state", "_amp_lazy_init", "_amp_combined_init", "_reset_all_combine_flags")
    ],
    "sparse/wrappers/growing": ["torch._C", "torch._C._current_graph_task_id"],
    "sparse/wrappers/parallel": [
        *("torch._dynamo", "ddp._get_active_ddp_module", "ddp._remove_autograd_hooks", "ddp._module_parameters"),
        *("ddp._comm_hooks", "ddp._has_rebuilt_buckets", "ddp._static_graph_delay_allreduce_enqueued"),
        *("ddp._delay_all_reduce_params", "torch.autograd.Variable._execution_engine"),
    ],
    "weights/onnx_file": ["torch._C", "torch._C._jit_set_onnx_log_enabled"],
    "weights/unpickle": ["torch._utils", "torch._utils._rebuild_tensor"],
    "sweeps/parallel": ["submitit.JobEnvironment._usr_sig"],
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    upward = []
    for module, path in SOURCES.items():
        for name in imported_names(path):
            top, package, *_ = [*name.split("."), ""]
            is_other = top == "runner" and package not in ("__version__", module.parts[0])
            if is_other and DEPTH[package] <= DEPTH[module.parts[0]]:
                upward.append(f"{module} imports {name}")
    # The package offers this name, and imports it only when it is used.
    assert set(upward) == {"__init__ imports runner.run.models.load_model"}


def test_no_modules_import_each_other_in_a_circle():
    names = {".".join(("runner", *module.parts)).removesuffix(".__init__"): path for module, path in SOURCES.items()}
    del names["runner"]
    graph = {
        name: {it if it in names else it.rpartition(".")[0] for it in imported_names(path)} & names.keys() - {name}
        for name, path in names.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(names)  # it raises on a circle


def test_private_names_stay_where_they_are_listed():
    for module, path in SOURCES.items():
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        others = (node for node in nodes if isinstance(node, ast.Attribute))
        used = {
            node.attr for node in others if not re.match(r"self$|super\(\)$|Coupling$|os$", ast.unparse(node.value))
        }
        used |= {part for name in imported_names(path) for part in name.split(".")}
        private = {name for name in used if re.fullmatch(r"_(?!_|foreach|replace$|asdict$|fields$|target_$)\w+", name)}
        assert private == {name.rpartition(".")[2] for name in PRIVATE.get(module.as_posix(), [])}, module


# Apex runs only on its cards, so it is never installed here.
@pytest.mark.parametrize("name", [name for names in PRIVATE.values() for name in names if not name.startswith("apex.")])
def test_a_private_name_is_still_there(name):
    owner, _, leaf = name.rpartition(".")
    examples = {"layer": torch.nn.Linear(1, 1), "operator": torch.ops.aten.add.Tensor}
    if owner == "ddp":  # an instance would need a process group
        assert re.search(rf"(self\.|def ){leaf}\b", inspect.getsource(torch.nn.parallel.distributed))
    else:
        assert hasattr(examples.get(owner) or pkgutil.resolve_name(owner), leaf)
