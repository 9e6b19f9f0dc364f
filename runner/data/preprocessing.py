"""How an image file becomes a trained model's input, with nothing left to a default or to the training data."""

from dataclasses import dataclass
from typing import Any, Literal

from runner.data.images import Size
from runner.data.options import Interpolation


@dataclass(frozen=True)
class Preprocessing:
    input_shape: tuple[int, int, int]  # of the run's dataset: channels, height and width
    resize: int  # at that height
    interpolation: Interpolation
    mean: tuple[float, ...]  # one for each channel
    std: tuple[float, ...]
    pixels: Literal["seen", "stored"]
    white_level: int | None  # None with `stored` pixels
    stage_height: int | None  # of weights that trained on smaller images than the dataset's

    def record(self) -> dict[str, Any]:
        """Plain values for another program, at the size that the model takes."""
        channels, height, _ = self.input_shape
        scale = (self.stage_height or height) / height
        size, cover = self._scaled(scale), self._scaled(scale * (self.resize / height))
        is_square = size[0] == size[1] and cover[0] == cover[1]
        return {
            "channels": channels,
            "image_size": size[0] if is_square else list(size),
            "resize": cover[0] if is_square else list(cover),
            "interpolation": self.interpolation,
            "mean": list(self.mean),
            "std": list(self.std),
            "pixels": self.pixels,
            "white_level": self.white_level,
        }

    def _scaled(self, factor: float) -> Size:
        _, height, width = self.input_shape
        return max(1, round(height * factor)), max(1, round(width * factor))
