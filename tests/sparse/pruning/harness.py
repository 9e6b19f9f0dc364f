"""A loop small enough to read, which drives a strategy as the runner does and shows every step."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn

from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Strategy

STEPS_PER_EPOCH = 5


def mlp() -> nn.Module:
    """8 x 20 + 20 x 4 = 240 prunable weights."""
    return nn.Sequential(nn.Linear(8, 20), nn.LayerNorm(20), nn.Tanh(), nn.Linear(20, 4))


def run_facts(make: Callable[[], nn.Module] = mlp, epochs: int = 2, **changes) -> RunFacts:
    def build_model(seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return make()

    values = {"input_shape": (1, 1, 8), "seed": 0, "batch_size": 4, "epochs": epochs, **changes}
    return RunFacts(build_model, steps_per_epoch=lambda batch_size: STEPS_PER_EPOCH, **values)


def cloned(tensors) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def zeros_in(tensors, names) -> int:
    return sum(int((tensors[name] == 0).sum()) for name in names)


def begin(strategy: Strategy, facts: RunFacts, **fields) -> ModelState:
    strategy.plan(facts)
    weights = cloned(facts.build_model(facts.seed).state_dict())
    return strategy.begin(ModelState(weights, ema=cloned(weights), **fields))


def sgd(parameters) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def train(
    strategy: Strategy, facts: RunFacts, state: ModelState, stage: int = 0, steps=None, make_optimizer=sgd
) -> Iterator[ModelState]:
    """Yields the state as it would be saved after each step."""
    state = copy.deepcopy(state)
    model = facts.build_model(0)
    model.load_state_dict(state.weights)
    optimizer = make_optimizer(model.parameters())
    live = LiveWeights(dict(model.named_parameters()), state.ema, lambda: cloned(model.state_dict()))
    hook = strategy.attach(state, stage, live)
    for step in steps or range(1, facts.total_steps + 1):
        inputs = torch.randn(4, facts.input_shape[2], generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), torch.arange(4)).backward()
        with torch.no_grad():
            hook.before_step(step)
            optimizer.step()
            hook.after_step(step)
            for name, weight in model.state_dict().items():
                state.ema[name].lerp_(weight, 0.1)
        hook.save(state)
        state.weights = live.snapshot()
        yield copy.deepcopy(state)
