import math
import shutil

import pytest
import torch

from runner.data.source import Batch, DataInfo
from runner.tasks.distillation import Distillation, Teacher
from runner.weights.read import WeightsFile
from tests.hardware.runs import ANY_MODEL, SHORT, STRATEGIES, completed, interrupted, stopping_at, trained_state
from tests.seams.kit import column

STUDENT = (*SHORT, "model.blocks=2", "task=distillation")


@pytest.fixture
def teacher(run_cli):
    return completed(run_cli(*ANY_MODEL, "model=lenet300", "epochs=1"))


def test_the_loss_weighs_the_labels_against_the_softened_teacher():
    task = Distillation(temperature=2, weight=0.25)
    task.learn_from(lambda images: torch.tensor([[2 * math.log(3), 0]]), 0)  # softened: 3/4 and 1/4
    outputs = torch.tensor([[0, 2 * math.log(4)]])  # 1/17 and 16/17; softened: 1/5 and 4/5
    gap = 0.75 * math.log(0.75 / 0.2) + 0.25 * math.log(0.25 / 0.8)
    loss = task.loss(outputs, Batch(torch.zeros(1, 1), torch.tensor([0]), 1))
    assert loss.item() == pytest.approx(0.75 * math.log(17) + 0.25 * 4 * gap)


def test_the_teacher_sees_its_own_kind_of_image_and_answers_in_the_runs_order():
    class Seeing:
        def forward(self, images):
            self.images = images
            return torch.tensor([[1.0, 2.0, 3.0]])

    engine, data = Seeing(), {"input_shape": [1, 6, 6], "mean": [0.5], "std": [0.1]}
    source = WeightsFile({}, classes=("b", "c", "a"), data=data)
    student = DataInfo((1, 4, 4), ("a", "b", "c"), 0, 0)
    ask = Teacher(engine.forward, torch.device("cpu"), source, student, {"mean": [0.2], "std": [0.3]})
    assert ask(torch.full((1, 1, 4, 4), (0.8 - 0.2) / 0.3)).tolist() == [[3, 1, 2]]
    torch.testing.assert_close(engine.images, torch.full((1, 1, 6, 6), (0.8 - 0.5) / 0.1))


@pytest.mark.parametrize(("strategy", "level"), [("compound", "O2"), ("channels", "O1"), ("lottery", "O3")])
@pytest.mark.slow_after(1)
def test_a_student_of_another_model_resumes_exactly(run_cli, device, teacher, strategy, level):
    command = (*STUDENT, *STRATEGIES[strategy], f"task.teacher={teacher.folder}", f"amp={level}", f"device={device}")
    unbroken = completed(run_cli(*command))
    with stopping_at(3):
        stopped = interrupted(run_cli(*command), 3)
    completed(run_cli(f"resume={stopped.folder}"))
    tolerance = 0 if device == "cpu" else 0.05
    torch.testing.assert_close(trained_state(stopped), trained_state(unbroken), rtol=0, atol=tolerance)


def test_a_student_that_equals_its_teacher_has_nothing_to_learn_from_it(run_cli, teacher):
    own = (f"weights={teacher.folder}", "task=distillation", f"task.teacher={teacher.folder}", "task.weight=1")
    run = completed(run_cli(*own, "epochs=1", "batch_size=16", "amp=O0", "optimizer.weight_decay=0"))
    assert column(run, "train_loss") == [pytest.approx(0, abs=1e-5)]
    assert run.summary["val_loss"] == pytest.approx(teacher.summary["val_loss"], rel=1e-4)
    assert run.summary["train_flops"] == pytest.approx(teacher.summary["train_flops"] * 4 / 3)


@pytest.mark.slow
def test_a_run_resumes_only_under_its_own_teacher_and_its_result_needs_none(run_cli, teacher, tmp_path):
    with stopping_at(3):
        run = interrupted(run_cli(*STUDENT, f"task.teacher={teacher.folder}"), 3)
    moved = shutil.copytree(teacher.folder, tmp_path / "moved")
    shutil.rmtree(teacher.folder)
    assert "task.teacher" in run_cli(f"resume={run.folder}").output
    completed(run_cli(*ANY_MODEL, "model=lenet300", "epochs=1", "seed=1", folder=teacher.folder))
    assert "no longer holds the weights" in run_cli(f"resume={run.folder}").output
    completed(run_cli(f"resume={run.folder}", f"task.teacher={moved}"))
    for folder in (moved, teacher.folder):
        shutil.rmtree(folder)
    completed(run_cli("mode=eval", f"weights={run.folder}"))
    assert completed(run_cli(f"weights={run.folder}", "epochs=1")).checkpoint()["config"]["task"] == {
        "kind": "classification",
        "class_weights": None,
    }


@pytest.mark.slow
def test_a_student_keeps_its_teachers_validation_split(run_cli):
    split = ("dataset.val_fraction=0.25", "epochs=1")
    teacher = completed(run_cli(*SHORT, *split))
    student = completed(run_cli(*STUDENT, *split, "seed=5", f"task.teacher={teacher.folder}"))
    assert student.checkpoint()["data"]["split"]["held"] == teacher.checkpoint()["data"]["split"]["held"]


@pytest.mark.slow
def test_a_teacher_that_cannot_teach_is_refused(run_cli, teacher, tmp_path):
    torch.save(teacher.checkpoint()["state_dict"], bare := tmp_path / "bare.pt")
    given = f"task.teacher={teacher.folder}"
    for overrides, words in [
        ((), "Add task.teacher"),
        (("task.teacher=nowhere",), "does not exist"),
        ((given, "dataset.num_classes=12"), "The teacher has 10 classes and lacks 2"),
        ((given, "dataset.channels=1"), "dataset.channels=3"),
        ((f"task.teacher={bare}",), "task.teacher: The weights do not fit"),
    ]:
        run = run_cli(*STUDENT, *overrides)
        assert run.code == 1 and words in run.output, run.output


@pytest.mark.parametrize(
    ("source", "classes", "places"),
    [
        (WeightsFile({}, classes=("d", "b", "c", "a")), ("a", "b"), [3, 1]),
        (WeightsFile({}, data={"classes": ["d", "b", "c", "a"]}), ("a", "d"), [3, 0]),
        (WeightsFile({"fc.weight": torch.zeros(1000, 2)}), ("n01440764", "n02102040"), [0, 217]),
    ],
    ids=["run", "export of another tool's file", "published for ImageNet"],
)
def test_a_teacher_with_more_classes_gives_its_logits_for_the_runs_own(source, classes, places):
    student, scaling = DataInfo((1, 4, 4), classes, 0, 0), {"mean": [0.0], "std": [1.0]}
    ask = Teacher(lambda images: torch.arange(1000.0)[None], torch.device("cpu"), source, student, scaling)
    assert ask(torch.zeros(1, 1, 4, 4)).tolist() == [places]


def test_a_student_learns_a_few_of_its_teachers_classes(run_cli, teacher):
    run = completed(run_cli(*STUDENT, f"task.teacher={teacher.folder}", "dataset.num_classes=4", "epochs=1"))
    assert "Of the teacher's 10 classes, the 4" in run.output and len(run.checkpoint()["state_dict"]["head.bias"]) == 4
