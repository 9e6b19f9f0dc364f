"""A user's programs around the two trainers' callbacks. Each trains until `epochs`, from a checkpoint if given one."""

import torch
from torch import nn

from tests.released.own_loop import network

EPOCHS, SAVED_AFTER = 4, 2  # in the middle of the second of three stages
STAGES = [1, 2, -1]


def _rows():
    inputs = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": row[:3].argmax()} for row in inputs]


def _sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def under_lightning(folder, epochs, resume=False):
    import lightning

    from runner.sparse.wrappers.lightning import GrowthCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.network(batch["inputs"]), batch["labels"])

        def configure_optimizers(self):
            return _sgd(self)

    module, file = Module(), folder / "last.ckpt"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [GrowthCallback(STAGES, kind="width")]
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(_rows(), batch_size=16), ckpt_path=file if resume else None)
    trainer.save_checkpoint(file)
    return module.network


def under_transformers(folder, epochs, resume=False):
    from transformers import Trainer, TrainingArguments

    from runner.sparse.wrappers.huggingface import GrowthCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, inputs, labels):
            return {"loss": nn.functional.cross_entropy(self.network(inputs), labels)}

    settings = TrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        optim="adamw_torch",
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = Model()
    Trainer(model, settings, train_dataset=_rows(), callbacks=[GrowthCallback(STAGES, kind="depth")]).train(resume)
    return model.network


TRAINERS = {"lightning": under_lightning, "transformers": under_transformers}
