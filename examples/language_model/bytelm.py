"""A byte-level language model: a dataset, a model and a task. Only the task knows about the runner."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.tasks.base import Batch, Metric, Task

BYTES = 256


class Text(torch.utils.data.Dataset):
    """Windows of a file, each with the bytes that follow its own. The file's last tenth is held out."""

    def __init__(self, train: bool, root: str, context: int) -> None:
        content = torch.tensor(list(Path(root).read_bytes()))
        cut = len(content) * 9 // 10
        self.windows = (content[:cut] if train else content[cut:]).unfold(0, context + 1, context)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.windows[index, :-1], self.windows[index, 1:]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(4 * width, width),
        )

    def forward(self, stream: Tensor) -> Tensor:
        parts = self.query_key_value(self.norm(stream)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        stream = stream + self.mix(attended.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


class Transformer(nn.Module):
    def __init__(self, context: int, width: int, heads: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.places(places))))


class NextByte(Task):
    metrics = (Metric("bits_per_byte", smaller_is_better=True), Metric("right", percent=True))

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), batch.targets.flatten())

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Sums over the windows, which the runner divides by their number."""
        return {
            "bits_per_byte": self.loss(outputs, batch) / math.log(2) * batch.size,
            "right": 100 * (self.predict(outputs) == batch.targets).float().mean(1).sum(),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(2)
