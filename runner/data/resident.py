"""Images that stay on an accelerator, where batches are gathered, shifted and mirrored."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.data.source import Feed


class Resident:
    """A batch then costs the host one small copy of indices. Its pixels equal those of `shift` and `mirror`."""

    def __init__(self, pixels: np.ndarray, feed: Feed) -> None:
        self.source, self._put = pixels, feed.put
        self._pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(feed.device)

    def take(self, indices: np.ndarray) -> Tensor:
        return self._pixels.index_select(0, self._put(torch.from_numpy(indices.astype(np.int64))))

    def take_moved(self, indices: np.ndarray, padding: int, offsets: np.ndarray, mirrored: np.ndarray) -> Tensor:
        _, height, width, channels = self._pixels.shape
        rows, columns = offsets[:, :1] + np.arange(height), offsets[:, 1:] + np.arange(width)
        columns = np.where(mirrored[:, None], columns[:, ::-1], columns)
        plan = self._put(torch.from_numpy(np.column_stack([indices, rows, columns]).astype(np.int64)))
        batch = self._pixels.index_select(0, plan[:, 0])
        if padding:
            batch = pad(batch, (0, 0, *[padding] * 4))
            batch = batch.gather(1, plan[:, 1 : 1 + height, None, None].expand(-1, -1, *batch.shape[2:]))
        return batch.gather(2, plan[:, None, 1 + height :, None].expand(-1, height, -1, channels))
