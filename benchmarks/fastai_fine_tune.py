"""fastai's `fine_tune` on a task's folder, for as many epochs as fill the given seconds."""

import argparse
import json
import time
from pathlib import Path

from fastai.vision import all as fastai


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    for name in ("--pixels", "--seconds", "--seed"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device")
    flags = parser.parse_args()
    is_small = len(fastai.get_image_files(flags.folder / "images" / "train")) < 2000
    sized = {"img_size": flags.pixels} if "patch" in flags.model else {}

    def tuned(epochs: int) -> tuple[fastai.Learner, list[float]]:
        """With each epoch's training time. Its default batch of 64 would leave a small folder next to no steps."""
        fastai.set_seed(flags.seed)
        transforms = {"item_tfms": fastai.Resize(flags.pixels), "batch_tfms": fastai.aug_transforms()}
        loaders = fastai.ImageDataLoaders.from_folder(
            flags.folder / "images", valid="val", bs=16 if is_small else 64, num_workers=0, **transforms
        ).to(flags.device)
        marks: list[float] = []
        timer = fastai.Callback(
            before_train=lambda _: marks.append(-time.perf_counter()),
            after_train=lambda _: marks.append(marks.pop() + time.perf_counter()),
        )
        learner = fastai.vision_learner(loaders, flags.model, metrics=fastai.accuracy, cbs=timer, **sized)
        with learner.no_bar(), learner.no_logging():
            learner.fine_tune(epochs)
        return learner, marks

    frozen, thawed = tuned(1)[1]
    learner, seconds = tuned(max(1, round((flags.seconds - frozen) / thawed)))
    unseen = learner.dls.test_dl(fastai.get_image_files(flags.folder / "unseen"), with_labels=True)
    with learner.no_bar(), learner.no_logging():
        accuracy = learner.validate(dl=unseen)[1]
    print(json.dumps({"unseen_acc1": 100 * accuracy, "epochs": seconds, "train_seconds": sum(seconds)}))


if __name__ == "__main__":
    main()
