"""int8, torch.export and the closing table, in real runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from torch import nn

from runner.data import archives
from runner.errors import UserError
from runner.models.residual import ConvNet
from runner.models.small import BatchNormMlp
from runner.modes import export_data
from runner.modes.export_table import report_files
from runner.tasks.classification import Classification
from runner.weights import latency, onnx_file
from runner.weights.export import export_model
from runner.weights.int8_file import balanced, expected_loss
from runner.weights.options import ExportOptions
from runner.weights.read import WeightsFile
from runner.weights.signature import Signature
from tests.hardware.runs import completed
from tests.modes.photos import all_bytes
from tests.seams.kit import PROJECT, SUMS
from tests.support import ROOT, TINY

QUIET = ("workers=0", "device=cpu", "amp=O0")
ALL = "export.formats=[safetensors,onnx,onnx_int8,torch_export]"
INT8 = "export.formats=[onnx_int8]"

ONLY_TORCH = """
import sys
sys.modules["runner"] = sys.modules["torchvision"] = None  # importing either now fails
import torch
program, batches = torch.export.load("model.pt2").module(), torch.load("batches.pt")
torch.save([program(batch) for batch in batches], "logits.pt")
"""


def export(model, folder, format_, example, calibration=None, **options):
    source, options = WeightsFile(model.state_dict(), classes=("a", "é")), ExportOptions((format_,), **options)
    return export_model(model, source, Signature(example), folder, options, calibration)[0]


def rows(run):
    return {row["format"]: row for row in run.summary["exports"]}


def written(run):
    return sorted(path.name for path in run.folder.glob("*model*"))


def input_range(path):
    """The lowest and highest values that the file's quantised input can take."""
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    node = next(node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "images")
    scale, zero = (float(constants[name]) for name in node.input[1:])
    return -zero * scale, (255 - zero) * scale


@pytest.fixture
def photos(tmp_path):
    """Training images are grey 40 or 100 within a white frame, which evaluation crops away. Held-out ones are 200."""
    for split, levels in (("train", (40, 100)), ("val", (200, 200))):
        for name, level in zip("ab", levels, strict=True):
            (tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(4):
                pixels = np.full((16, 16, 3), 255, np.uint8)
                pixels[1:-1, 1:-1] = level - number
                Image.fromarray(pixels).save(tmp_path / "photos" / split / name / f"{number}.png")
    return tmp_path / "photos"


def train_on(run_cli, root):
    data = ("dataset=folder", f"dataset.root={root}", "dataset.image_size=14", "dataset.mean=0", "dataset.std=1")
    return completed(run_cli(*data, "model.width=4", "model.blocks=1", "epochs=1", "batch_size=4", *QUIET))


def test_every_file_is_listed_with_its_size_and_the_score_of_its_own_runtime(run_cli):
    trained = completed(run_cli(*TINY, "model.blocks=1", "epochs=4"))
    run = completed(run_cli("mode=export", f"weights={trained.folder}", ALL, "export.calibration_samples=35", *QUIET))
    assert written(run) == ["model.int8.onnx", "model.json", "model.onnx", "model.pt2", "model.safetensors"]
    for row in rows(run).values():
        assert row["bytes"] == (run.folder / row["file"]).stat().st_size
        line = [row["file"], f"{row['bytes']:,}", row["runtime"], f"{row['latency_ms']:.3f}", "ms"]
        assert " ".join([*line, f"{row['val_acc1']:.2f}%"]) in " ".join(run.output.split())
        assert row["val_acc1"] == pytest.approx(trained.summary["best_acc1"], abs=10 * ("int8" in row["file"]))
    assert trained.summary["best_acc1"] > 30
    assert [run.summary[key] for key in ("val_samples", "calibration_samples", "latency_threads")] == [20, 35, 1]
    assert "on 1 CPU thread. Scored on 20 validation images" in run.output


@pytest.mark.slow
def test_a_part_of_the_split_is_scored_on_request_or_for_a_costly_model(run_cli, monkeypatch):
    trained = completed(run_cli(*TINY, "model.blocks=1", "dataset.val_samples=600", "epochs=1"))
    weights = (f"weights={trained.folder}", "export.formats=[safetensors]", *QUIET)
    limited = ("limit_val_batches=3", "batch_size=13")
    scored, run = (completed(run_cli(f"mode={mode}", *weights, *limited)) for mode in ("eval", "export"))
    assert rows(run)["safetensors"]["val_acc1"] == pytest.approx(scored.summary["val_acc1"])
    assert run.summary["val_samples"] == 39 and "39 of the 600" in run.output
    monkeypatch.setattr(export_data, "_SCORING_BUDGET", 1)
    for setting, count in (("null", 512), (37, 37), (9999, 600), (0, None)):
        run = completed(run_cli("mode=export", *weights, f"export.val_samples={setting}"))
        assert run.summary["val_samples"] == count


@pytest.mark.slow
def test_int8_is_calibrated_on_training_images_as_evaluation_frames_them(run_cli, photos):
    trained = train_on(run_cli, photos)
    run = completed(run_cli("mode=export", f"weights={trained.folder}", INT8, *QUIET))
    assert written(run) == ["model.int8.onnx", "model.json"] and run.summary["calibration_samples"] == 8
    # A random crop would have seen the white frame, and a held-out image grey 200.
    assert input_range(run.folder / "model.int8.onnx") == pytest.approx((0, 100 / 255))

    held_out = run_cli("mode=export", f"weights={trained.folder}", f"dataset.root={photos / 'val'}", INT8, *QUIET)
    assert held_out.code == 1 and "counts as held out" in held_out.output and not written(held_out)


def test_the_int8_file_itself_is_scored_and_a_loss_beyond_noise_is_warned_of(run_cli, photos, tmp_path):
    model = BatchNormMlp((3, 14, 14), 2).eval()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):  # each passes on the mean of its inputs
                layer.weight.fill_(1 / layer.in_features)
                if layer.bias is not None:
                    layer.bias.zero_()
        model.head.weight[0], model.head.bias[0] = 0, 150 / 255
    torch.save(model.state_dict(), tmp_path / "weights")
    # It answers b for what is brighter than 150, as int8 can show nothing to be once it has seen at most 100.
    for path in sorted((photos / "val" / "a").iterdir())[1:]:
        path.unlink()
    data = ("dataset=folder", f"dataset.root={photos}", "dataset.image_size=14", "dataset.mean=0", "dataset.std=1")
    command = ("mode=export", f"weights={tmp_path / 'weights'}", "model=mlp_bn", *data, INT8, *QUIET)
    run = completed(run_cli(*command))
    assert (run.summary["fp32_val_acc1"], rows(run)["onnx_int8"]["val_acc1"]) == (80, 20)
    assert "wrong on 3 more of 5, which is within noise" in run.output and "large loss" not in run.output
    for path in list((photos / "val").glob("*/*.png")):
        for number in range(3):
            shutil.copy(path, path.with_stem(f"{path.stem}_{number}"))
    run = completed(run_cli(*command))
    assert "from 80.00% to 20.00%. That is a large loss" in run.output


@pytest.mark.slow
def test_images_that_were_trained_on_are_owned_up_to_and_a_broken_one_spoils_only_the_score(run_cli, photos):
    command = ("mode=export", f"weights={train_on(run_cli, photos).folder}", "export.formats=[safetensors]", *QUIET)
    shutil.copy(photos / "train" / "a" / "0.png", photos / "val" / "a" / "copy.png")
    run = completed(run_cli(*command))
    assert "trained on 1 of the 9 validation samples" in run.output and run.summary["val_trained_on"] == 1
    (photos / "val" / "a" / "broken.png").write_bytes(b"no image")
    run = completed(run_cli(*command, "dataset.hold_mb=0"))
    assert "broken.png" in run.output and rows(run)["safetensors"]["val_acc1"] is None


@pytest.mark.slow
def test_without_data_nothing_is_downloaded_or_scored_and_int8_is_refused(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_download", lambda *_: pytest.fail("it began a download"))
    torch.save(BatchNormMlp((1, 28, 28), 10).state_dict(), tmp_path / "weights")
    command = ("mode=export", f"weights={tmp_path / 'weights'}", "model=mlp_bn", "dataset=mnist", *QUIET)
    run = completed(run_cli(*command, f"dataset.root={tmp_path / 'none'}"))
    assert (
        written(run) == ["model.json", "model.onnx", "model.safetensors"] and "export downloads nothing" in run.output
    )
    assert [row["val_acc1"] for row in rows(run).values()] == [None, None] and "top-1" not in run.output
    refused = run_cli(*command, f"dataset.root={tmp_path / 'none'}", ALL)
    assert refused.code == 1 and "calibrated on training images" in refused.output and not written(refused)
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_dictionaries_go_in_by_keyword_and_are_scored_by_the_tasks_headline(run_cli):
    trained = completed(run_cli(*SUMS, "optimizer.lr=0"))
    command = (*PROJECT, "task=regression", "model=adder", "mode=export", f"weights={trained.folder}", *QUIET)
    run = completed(run_cli(*command, "dataset=sums", "export.formats=[onnx,torch_export]"))
    # Untrained, it is wrong by each held-out digit: 0 1 2 3 4 0 1.
    assert [row["val_distance"] for row in rows(run).values()] == pytest.approx([11 / 7] * 2)
    program = torch.export.load(run.folder / "model.pt2").module()
    assert program(digit=torch.tensor([3]), offset=torch.tensor([[0.5]])).tolist() == [0.5]
    for more, words in (((), "own dataset, parts.Sums"), (("dataset=sums",), "no convolution or linear layer")):
        refused = run_cli(*command, *more, INT8)
        assert refused.code == 1 and words in refused.output and not written(refused)


@pytest.mark.slow
def test_a_transformer_on_tokens_survives_int8(run_cli, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 19)
    language = ("--config-dir", ROOT / "examples" / "language_model", "recipe=bytes", "model.width=16", *QUIET)
    language += ("model.blocks=1", "dataset.context=8", f"dataset.root={tmp_path / 'text.txt'}")
    trained = completed(run_cli(*language, "epochs=3", "optimizer.lr=0.02"))
    run = completed(run_cli(*language, "mode=export", f"weights={trained.folder}", INT8))
    bits = trained.summary["best_bits_per_byte"]
    assert bits < 5 and rows(run)["onnx_int8"]["val_bits_per_byte"] == pytest.approx(bits, rel=0.02)


@pytest.mark.parametrize(("reduce_range", "largest"), [(True, 64), (False, 127)])
def test_int8_has_small_weights_the_classes_and_nearly_the_same_logits(tmp_path, reduce_range, largest):
    torch.manual_seed(0)
    model, images = ConvNet(3, 2, width=32, blocks=1).eval(), torch.randn(16, 3, 8, 8)
    path = export(model, tmp_path, "onnx_int8", images[:3], images.split(8), reduce_range=reduce_range)
    weights = [it for it in map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer) if it.ndim > 1]
    assert [(it.dtype, abs(it).max()) for it in weights] == [(np.int8, largest)] * 5
    assert [(entry.domain, entry.version) for entry in onnx.load(path).opset_import] == [("", 14)]
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "é"]
    if reduce_range:  # without it, the sums depend on the processor
        logits = session.run(["logits"], {"images": images[:5].numpy()})[0]
        np.testing.assert_allclose(logits, model(images[:5]).detach(), atol=0.01)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(arrays(np.float32, array_shapes(min_dims=3, max_dims=4, max_side=4), elements=st.integers(-1000, 1000)))
def test_rounding_errors_cancel_in_each_filter_and_zeros_stay(weights):
    for exact, rounded in zip(weights, balanced(weights, 64), strict=True):
        step = abs(exact).max() / 64 or 1
        np.testing.assert_allclose(rounded / step, (rounded / step).round(), atol=1e-4)
        assert abs(rounded - exact).max() < step and abs((rounded - exact).sum()) <= 0.501 * step
        assert abs(rounded).max() == abs(exact).max() and not rounded[exact == 0].any()


def test_int8_keeps_what_small_weights_beside_a_large_one_add_up_to(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 1, 3, bias=False), nn.Flatten())
    model[0].weight.data.fill_(0.4 / 64)[0, 0, 0, 0] = 1  # the nearest level of each small one is zero
    images = torch.linspace(0, 1, 8).view(8, 1, 1, 1).expand(8, 4, 3, 3).contiguous()
    session = onnxruntime.InferenceSession(export(model, tmp_path, "onnx_int8", images[:3], [images]))
    assert session.run(None, {"images": images[-1:].numpy()})[0].item() == pytest.approx(1 + 35 * 0.4 / 64, abs=0.01)


def test_int8_needs_a_recent_opset_and_samples(tmp_path):
    with pytest.raises(UserError, match="13 or more"):
        ExportOptions(("onnx_int8",), opset=11)
    with pytest.raises(UserError, match="training samples"):
        export(nn.Linear(2, 2), tmp_path, "onnx_int8", torch.zeros(3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["onnx", "onnx_int8", "torch_export"])
def test_a_graph_names_no_file_on_this_machine(tmp_path, format_):
    images = torch.randn(3, 1, 8, 8)
    # From opset 18 torch uses its newer exporter, which records stack traces.
    content = all_bytes(export(ConvNet(1, 2, 4, 1), tmp_path, format_, images, [images], opset=18))
    for text in (str(ROOT), str(tmp_path), sys.prefix, "residual.py"):
        assert text.encode() not in content


@pytest.mark.slow
def test_the_program_runs_with_only_torch_at_any_batch_size(tmp_path):
    model, batches = ConvNet(3, 2, width=4, blocks=1), [torch.randn(count, 3, 8, 8) for count in (1, 7)]
    export(model, tmp_path, "torch_export", torch.zeros(3, 3, 8, 8))
    torch.save(batches, tmp_path / "batches.pt")
    subprocess.run([sys.executable, "-c", ONLY_TORCH], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), [model.eval()(batch) for batch in batches])


class DependsOnBatch(nn.Module):
    def forward(self, inputs):
        return inputs * len(inputs)


class Counts(nn.Module):
    calls = 0

    def forward(self, inputs):
        Counts.calls += 1
        return inputs + Counts.calls


@pytest.mark.parametrize(("model", "words"), [(DependsOnBatch(), "for any batch size"), (Counts(), "logits differ")])
def test_a_program_that_is_not_the_model_is_not_kept(tmp_path, model, words):
    with pytest.raises(UserError, match=words):
        export(model, tmp_path, "torch_export", torch.zeros(3, 2))
    assert not list(tmp_path.iterdir())


def test_a_machine_that_turns_busy_slows_every_file_alike(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        return lambda inputs: clock.append(clock[-1] + seconds * (1 if clock[-1] < 0.1 else 3))

    monkeypatch.setattr(latency, "perf_counter", lambda: clock[-1])
    assert list(latency.latencies_ms([taking(0.001), taking(0.002)], None).values()) == pytest.approx([3, 6])


def test_the_expected_loss_is_the_probability_that_other_answers_give_up():
    logits = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.1, 0.1, 0.8]]).log()
    assert expected_loss(logits, torch.eye(3)[[2, 1, 2]]) == pytest.approx((0.6 + 0.1 + 0) / 3)


@pytest.mark.parametrize(("outlier", "in_float"), [(1, []), (3000, ["/model/model.4/Gemm"])])
def test_int8_leaves_only_the_layer_that_spoils_it_in_float(tmp_path, caplog, outlier, in_float):
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.ReLU())))[:-1]
    # The third layer's input has a channel that is of no use, and so large that the other two round to zero.
    for layer, last in zip(model[::2], (1, outlier, 0, 1), strict=True):
        layer.weight.data, layer.bias.data = torch.diag(torch.tensor([1.0, 1.0, last])), torch.zeros(3)
    inputs = 4 * torch.rand(256, 3, generator=torch.Generator().manual_seed(0))
    path = export(model, tmp_path, "onnx_int8", inputs[:3], inputs.split(32))
    caplog.set_level("INFO")
    figures = report_files([path], model, Signature(inputs[:3]), Classification(), None, "row", ExportOptions())
    assert figures["exports"][0]["float_layers"] == in_float
    assert ("partly in float" in caplog.text) == ("leaves 1 of its layers in float" in caplog.text) == bool(in_float)
    assert (onnx_file.open_runtime(path)(inputs).argmax(1) == model(inputs).argmax(1)).float().mean() > 0.97
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node)


def test_a_model_to_be_timed_gets_noise_in_its_floats_alone():
    model = nn.ParameterDict({"scale": torch.zeros(4), "order": nn.Parameter(torch.arange(4), requires_grad=False)})
    latency.with_noise(model)
    assert model["scale"].all() and model["order"].tolist() == [0, 1, 2, 3]
