"""Against the real transformers: its models keep their outputs, and its Trainer grows them and resumes."""

import inspect

import pytest
import torch

from runner.sparse import sparse_model_depth, sparse_model_width
from tests.sparse.growth.nets import count
from tests.support import assert_same_tensors

transformers = pytest.importorskip("transformers")
from runner.sparse.wrappers.huggingface import GrowthCallback  # noqa: E402

pytestmark = pytest.mark.slow
TOKENS = torch.randint(2, 20, (8, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 20, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 8}


def build(family="llama", layers=1, **settings):
    torch.manual_seed(0)
    own = {"llama": {"intermediate_size": 16}, "opt": {"ffn_dim": 16}}.get(family, {})
    settings |= {"num_hidden_layers": layers, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **own, **settings)
    )


def change_at_the_growth(model, **options):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    sparse_model_width(model, optimizer, 3, [1, -1], **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    before, shapes = model.eval()(TOKENS).logits, {name: each.shape for name, each in model.named_parameters()}
    model.train()(TOKENS)
    assert before.std() > 0.3
    return (model.eval()(TOKENS).logits - before).abs().max().item(), shapes


@pytest.mark.parametrize(
    ("family", "settings", "narrow"),
    [
        ("llama", {"num_key_value_heads": 2}, {"q_proj": (16, 16), "k_proj": (8, 16), "v_proj": (8, 16)}),
        ("gpt2", {}, {"c_attn": (16, 48), "wte": (20, 16)}),
        ("opt", {}, {"q_proj": (16, 16)}),
    ],
)
def test_a_widening_keeps_the_logits_under_tied_embeddings(family, settings, narrow, caplog):
    change, shapes = change_at_the_growth(model := build(family, **settings))
    assert change < 1e-4 and "changes the model's outputs" not in caplog.text
    assert {name.split(".")[-2]: shape for name, shape in shapes.items() if "weight" in name}.items() >= narrow.items()
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_growth_that_changes_the_logits_says_by_how_much(caplog):
    change, _ = change_at_the_growth(build(), widths=[0.75, 1])
    (notice,) = (record for record in caplog.records if "changes the model's outputs" in record.msg)
    assert change / 3 < notice.args[0] < change * 1.001  # it looks at two of the samples


def test_a_pretrained_model_is_not_shrunk(tmp_path):
    build().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    with pytest.raises(ValueError, match="from_pretrained loaded it"):
        sparse_model_width(model, torch.optim.SGD(model.parameters()), 1, [1, -1])(TOKENS)


class Sizes(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **_):
        self.seen.append(count(model))


def trainer_for(model, folder, *callbacks, **arguments):
    """Two optimizer steps an epoch. The Trainer must find the columns that the model does not take."""
    rows = [{"input_ids": row, "labels": row, "source": "made up"} for row in TOKENS]
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=1, use_cpu=True
    )
    return transformers.Trainer(model, settings, train_dataset=rows, callbacks=list(callbacks), **arguments)


@pytest.mark.parametrize("kind", ["width", "depth"])
def test_the_trainer_grows_and_resumes_from_its_own_checkpoints(kind, tmp_path):
    model, sizes = build(layers=2), Sizes()
    whole = count(model)
    trainer_for(model, tmp_path, GrowthCallback([2, -1], kind), sizes).train()
    assert sizes.seen == [sizes.seen[0]] * 4 + [whole] * 2 and sizes.seen[0] < 0.6 * whole
    for step in (3, 5):
        resumed = build(layers=2)
        trainer_for(resumed, tmp_path / "again", GrowthCallback([2, -1], kind)).train(
            str(tmp_path / f"checkpoint-{step}")
        )
        assert_same_tensors(resumed.state_dict(), model.state_dict())
    assert_same_tensors(type(model).from_pretrained(tmp_path / "checkpoint-6").state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path / "checkpoint-3")
    with pytest.raises(RuntimeError, match="size mismatch"):
        trainer_for(build(layers=2), tmp_path / "plain").train(str(tmp_path / "checkpoint-3"))


def test_a_model_wrapped_by_hand_keeps_its_signature_and_resumes_too(tmp_path):
    def trained(checkpoint=None):
        model = build(layers=2)
        optimizer, signature = torch.optim.AdamW(model.parameters()), inspect.signature(model.forward)
        sparse_model_depth(model, optimizer, 2, [2, -1], count="optimizer")
        assert inspect.signature(model.forward) == signature
        trainer_for(model, tmp_path, optimizers=(optimizer, None)).train(checkpoint)
        return model.state_dict()

    assert_same_tensors(trained(), trained(str(tmp_path / "checkpoint-3")))
