"""Images that stay on a card, where they are also cropped and flipped, several batches at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.data.resizing import Resizer
from runner.data.source import Feed

_PIXELS_AT_ONCE = 2**24  # of regions before they are resized. Each takes about 25 bytes meanwhile


class DeviceImages:
    def __init__(self, pixels: np.ndarray, feed: Feed) -> None:
        self.source, self._put = pixels, feed.put
        self._pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(feed.device)

    def take(self, indices: np.ndarray) -> Tensor:
        return self._pixels.index_select(0, self._put(torch.from_numpy(indices.astype(np.int64))))

    def take_moved(self, indices: np.ndarray, padding: int, offsets: np.ndarray, mirrored: np.ndarray) -> Tensor:
        """The pixels equal those of `shift` and `mirror`."""
        _, height, width, channels = self._pixels.shape
        rows, columns = offsets[:, :1] + np.arange(height), offsets[:, 1:] + np.arange(width)
        columns = np.where(mirrored[:, None], columns[:, ::-1], columns)
        plan = self._put(torch.from_numpy(np.column_stack([indices, rows, columns]).astype(np.int64)))
        batch = self._pixels.index_select(0, plan[:, 0])
        if padding:
            batch = pad(batch, (0, 0, *[padding] * 4))
            batch = batch.gather(1, plan[:, 1 : 1 + height, None, None].expand(-1, -1, *batch.shape[2:]))
        return batch.gather(2, plan[:, None, 1 + height :, None].expand(-1, height, -1, channels))

    def take_resized(self, regions: np.ndarray, resizer: Resizer) -> Tensor:
        """Within a grey level or so of `Resizer.region`.

        A region is its first pixel's place among all, its image's width, its height and width, and 1 to mirror it.
        """
        at_once = max(1, _PIXELS_AT_ONCE // int(regions[:, 2].max() * regions[:, 3].max()))
        parts = np.split(regions, range(at_once, len(regions), at_once))
        return torch.cat([self._resized(part, resizer) for part in parts])

    def _resized(self, regions: np.ndarray, resizer: Resizer) -> Tensor:
        """Regions are read as if all had the largest size, and resized by a matrix product along each axis."""
        first, stride, height, width, mirrored = self._put(torch.from_numpy(regions)).T[..., None, None]
        rows, columns = (torch.arange(int(most), device=first.device) for most in regions[:, 2:4].max(0))
        pixels = self._pixels.view(-1, resizer.channels)
        places = (first + rows[:, None] * stride + columns).clamp_(max=len(pixels) - 1)
        images = pixels.index_select(0, places.flatten()).view(*places.shape, -1)
        across = _filters(columns, width, resizer.size[1], resizer.interpolation)
        across = torch.where(mirrored > 0, across.flip(1), across)
        for filters in (across, _filters(rows, height, resizer.size[0], resizer.interpolation)):
            lines = images.transpose(1, 2)
            images = (filters @ lines.flatten(2).float()).round_().clamp_(0, 255).unflatten(2, lines.shape[2:])
        return images.to(torch.uint8)


def _filters(places: Tensor, lengths: Tensor, size: int, interpolation: str) -> Tensor:
    """For each region, the weight of each of its `places` in each of `size` new ones. Shrinking widens the filter."""
    scale = lengths / size
    centres = torch.arange(0.5, size, device=places.device)[:, None] * scale
    gap = ((places + 0.5 - centres) / scale.clamp(min=1)).abs()
    if interpolation == "bilinear":
        weights = (1 - gap).clamp(min=0)
    else:  # Keys' cubic, with a = -0.5
        weights = torch.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, (1 - gap) * (2 - gap).clamp(min=0) ** 2 / 2)
    weights = weights * (places < lengths)
    return weights / weights.sum(2, keepdim=True)
