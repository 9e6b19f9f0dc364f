import json
import subprocess
import sys
import tarfile
import zipfile

import onnxruntime
import pytest
import torch
from torch import nn

import runner
from runner.errors import UserError
from runner.models.residual import ConvNet
from runner.models.small import BatchNormMlp
from runner.weights.export import export_model
from runner.weights.options import ExportOptions
from runner.weights.read import WeightsFile
from runner.weights.signature import Signature
from tests.hardware.runs import completed
from tests.released.kit import FORMAT_1, recorded
from tests.support import ROOT, TINY, assert_same_tensors


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    with tarfile.open(FORMAT_1 / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_a_small_stage_loads_from_its_checkpoint_and_each_export(run_cli):
    growing = ("model.blocks=1", "sparse=width", "sparse.epochs_each_stage=[1,1]", "epochs=2", "ema.decay=0.5")
    trained = completed(run_cli(*TINY, *growing))
    stage, saved = trained.folder / "stage_0.pth.tar", trained.checkpoint("stage_0.pth.tar")
    files, program = (
        completed(run_cli("mode=export", f"weights={stage}", f"export.formats={formats}", "export.val_samples=0"))
        for formats in ("[safetensors,onnx]", "[torch_export]")
    )
    images = torch.randn(2, 3, 8, 8)
    [logits] = onnxruntime.InferenceSession(files.folder / "model.onnx").run(None, {"images": images.numpy()})
    random_state = torch.get_rng_state()
    for path in (stage, str(files.folder), program.folder, program.folder / "model.pt2"):
        model = runner.load_model(path)
        assert type(model) is ConvNet and not any(module.training for module in model.modules())
        assert model.head.in_features == 8
        assert_same_tensors(model.state_dict(), saved["state_dict"])
        torch.testing.assert_close(model(images), torch.from_numpy(logits))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert runner.load_model(trained.folder).head.in_features == 16
    assert_same_tensors(runner.load_model(stage, ema=True).state_dict(), saved["ema"])
    assert runner.load_model(stage, model=ConvNet(3, 10, 16, 1)).head.in_features == 8

    for path, words in ((files.folder / "model.onnx", "graph for a runtime"), (files.folder, "no moving average")):
        with pytest.raises(UserError, match=words):
            runner.load_model(path, ema=True)


@pytest.mark.parametrize(
    ("path", "run"),
    [(f"runs/{name}/checkpoint.pth.tar", name) for name in ("none", "depth", "compound", "O2", "lottery")]
    + [("exports/prune/model.compact.safetensors", "prune"), ("exports/width", "width")],
)
def test_a_file_of_format_1_loads(stored, path, run):
    model, saved = runner.load_model(stored / path), torch.load(stored / "runs" / run / "checkpoint.pth.tar")
    assert_same_tensors(model.state_dict(), saved["state_dict"])
    assert sum(parameter.numel() for parameter in model.parameters()) == recorded("runs")[run]["score"]["params"]


def test_a_users_class_is_never_imported_for_a_file(stored, monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_1.parent / "project")
    monkeypatch.delitem(sys.modules, "released_plugins", raising=False)
    with pytest.raises(UserError, match=r"released_plugins\.\w+, .* load_model\(path, model=MODEL\)"):
        runner.load_model(stored / "runs" / "own_classes" / "checkpoint.pth.tar")
    assert "released_plugins" not in sys.modules


def test_another_tools_file_needs_its_model_until_it_is_exported(run_cli, tmp_path):
    tensors, path = BatchNormMlp((3, 4, 4), 7).state_dict(), tmp_path / "weights"
    torch.save(tensors, path)
    for model, words in ((None, "does not say which model"), (ConvNet, "an instance"), (ConvNet(), "do not fit")):
        with pytest.raises(UserError, match=words):
            runner.load_model(path, model=model)
    own = BatchNormMlp((3, 4, 4), 7)
    assert runner.load_model(path, model=own) is own
    named = ("model=mlp_bn", "dataset=synthetic", "dataset.image_size=4", "dataset.num_classes=7")
    export = completed(run_cli("mode=export", f"weights={path}", *named, "export.formats=[safetensors]"))
    for model in (own, runner.load_model(export.folder)):
        assert_same_tensors(model.state_dict(), tensors)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(2)
        self.second.weight = self.first.weight = nn.Parameter(torch.randn(3, 3).T)

    def forward(self, inputs):
        return self.second(self.first(inputs))


def test_a_program_gives_its_weights_without_torchs_loader(tmp_path, monkeypatch):
    model, options = Tied(), ExportOptions(("torch_export",))
    [path] = export_model(model, WeightsFile(model.state_dict()), Signature(torch.zeros(3, 3)), tmp_path, options)
    monkeypatch.delattr(torch.export, "load")  # it unpickles
    assert_same_tensors(runner.load_model(path, model=Tied()).state_dict(), model.state_dict())

    path.write_bytes(path.read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "other.pt2", "w") as archive:
        archive.writestr("other/archive_format", "pt2")
    for name, words in (("model", "damaged"), ("other", "not written by mode=export"), ("none", "Cannot read")):
        with pytest.raises(UserError, match=words):
            runner.load_model(tmp_path / f"{name}.pt2")


@pytest.mark.parametrize(
    ("record", "weights"),
    [
        pytest.param("extra_files/runner.json", "serialized_state_dict.pt", id="torch 2.7"),
        pytest.param("archive/extra/runner.json", "archive/data/weights/model.pt", id="torch 2.8"),
    ],
)
def test_a_program_of_an_older_torch_gives_its_weights_and_runs_no_code(tmp_path, record, weights):
    def written(state):
        dtypes = {"weight": "float32"}
        with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
            archive.writestr(
                record, json.dumps({"format_version": 2, "architecture": {}, "blueprint": None, "dtypes": dtypes})
            )
            with archive.open(weights, "w") as file:
                torch.save(state, file)
        return tmp_path / "model.pt2"

    path = written({"model.weight": nn.Parameter(torch.tensor([[1.0, 2.0]]))})
    assert runner.load_model(path, model=nn.Linear(2, 1, bias=False)).weight.tolist() == [[1.0, 2.0]]
    with pytest.raises(UserError, match="could run code"):
        runner.load_model(written({"model.weight": print}), model=nn.Linear(2, 1, bias=False))


def test_importing_the_package_loads_no_torch():
    check = "import runner, sys; assert not hasattr(runner, 'other'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
