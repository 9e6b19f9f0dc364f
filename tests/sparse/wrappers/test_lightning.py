"""Against the real Lightning."""

import pytest
import torch
from torch import nn

from runner.sparse import sparse_model_depth, sparse_model_width
from tests.sparse.wrappers.two_ranks import build
from tests.support import assert_same_tensors

lightning = pytest.importorskip("lightning")
from runner.sparse.wrappers.lightning import GrowthCallback  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
BATCHES = list(torch.randn(4, 8, 9, generator=torch.Generator().manual_seed(0)))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, _ = build(seed=0)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[:, :6]), batch[:, 6:])

    validation_step = training_step

    def configure_optimizers(self):
        matrices, biases = ([each for each in self.parameters() if each.ndim == ndim] for ndim in (2, 1))
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": biases, "lr": 0.1}], lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(folder, *callbacks, checkpoint=None, module=None):
    """Two optimizer steps an epoch."""
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=4, accumulate_grad_batches=2, callbacks=[*callbacks, keeper], **quiet)
    module, loader = module or Regression(), torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(module, loader, loader, ckpt_path=checkpoint)
    return module.state_dict()


def by_hand(wrap):
    module = Regression()
    (optimizer,), (scheduler,) = module.configure_optimizers()
    wrap(module.network, optimizer, 4, [1, 2, -1])
    for _ in range(4):
        for pair in (BATCHES[:2], BATCHES[2:]):
            optimizer.zero_grad()
            for batch in pair:
                (module.training_step(batch) / 2).backward()
            optimizer.step()
        scheduler.step()
    return module.state_dict()


@pytest.mark.parametrize(("kind", "wrap"), [("width", sparse_model_width), ("depth", sparse_model_depth)])
def test_the_trainer_grows_as_a_plain_loop_does_and_resumes_from_its_own_checkpoints(kind, wrap, tmp_path):
    weights = fit(tmp_path, GrowthCallback([1, 2, -1], kind))
    assert_same_tensors(weights, by_hand(wrap))
    for epoch in (0, 1):
        checkpoint = tmp_path / f"epoch={epoch}.ckpt"
        assert_same_tensors(fit(tmp_path / "again", GrowthCallback([1, 2, -1], kind), checkpoint=checkpoint), weights)
    assert_same_tensors(Regression.load_from_checkpoint(tmp_path / "epoch=3.ckpt").state_dict(), weights)
    with pytest.raises(RuntimeError, match="size mismatch"):
        Regression.load_from_checkpoint(tmp_path / "epoch=1.ckpt", strict=False)


def test_a_network_that_training_never_calls_is_refused(tmp_path):
    module = Regression()
    module.second = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"did not call Regression.*module="):
        fit(tmp_path, GrowthCallback([1, -1]), module=module)


def test_the_first_wrong_argument_is_named():
    with pytest.raises(TypeError, match="epochs_each_stage"):
        GrowthCallback(3, count="forward")
    with pytest.raises(TypeError, match="steps_per_epoch"):
        GrowthCallback([1, -1], steps_per_epoch=2.0, init="zeros")
