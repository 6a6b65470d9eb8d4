"""Torchvision's operators for detectors, which exist only in its own library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptekit.upstream.torch_internals import largest, loop


def non_maximum_suppression(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """A loop over the boxes from the best. It carries which are suppressed, padded to the most that there can be."""
    count, most = dets.shape[0], largest(dets.shape[0]) + 1  # A loop must run at least once.
    places = torch.arange(count)
    order = scores.new_full((most,), -torch.inf).index_put((places,), scores).argsort(descending=True, stable=True)
    corners = dets.new_zeros(most, 4).index_put((places,), dets).index_select(0, order).t()
    low, high, ranks = corners[:2], corners[2:], torch.arange(most)

    def step(gone: Tensor, rank: Tensor, corners: Tensor, areas: Tensor) -> list[Tensor]:
        low, high = corners[:2], corners[2:]
        sides = (torch.minimum(high, high.index_select(1, rank)) - torch.maximum(low, low.index_select(1, rank))).relu()
        shared, is_kept = sides[0] * sides[1], ~gone.index_select(0, rank)
        is_near = shared / (areas.index_select(0, rank) + areas - shared) > iou_threshold
        return [gone | (is_near & is_kept), is_kept]

    steps, areas = torch.arange(count + 1), (high[0] - low[0]) * (high[1] - low[1])
    _, is_kept = loop(step, [ranks < 0], [steps.unsqueeze(1)], (corners, areas))
    return order.masked_select((ranks < 0).index_put((steps,), is_kept[:, 0]) & (ranks < count))


def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Any:
    """Bilinear sampling is separable, so each box is a product with one matrix for rows and one for columns."""
    if sampling_ratio <= 0:
        return NotImplemented  # Each box would choose its own number of samples.
    boxes = rois[:, 1:] * spatial_scale - 0.5 * aligned

    def weights(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
        extent = end - start if aligned else (end - start).clamp(min=1)
        shares = (torch.arange(bins * sampling_ratio, dtype=x.dtype) + 0.5) / (bins * sampling_ratio)
        points = (start.unsqueeze(1) + extent.unsqueeze(1) * shares).unsqueeze(2)
        tents = (1 - (points.clamp(0, size - 1) - torch.arange(size, dtype=x.dtype)).abs()).relu()
        return tents.masked_fill((points < -1) | (points > size), 0).unflatten(1, (bins, sampling_ratio)).mean(2)  # type: ignore[no-any-return]

    rows = weights(boxes[:, 1], boxes[:, 3], pooled_height, x.shape[2])
    columns = weights(boxes[:, 0], boxes[:, 2], pooled_width, x.shape[3])
    # Rows of all the pictures are joined, so that no picture is copied once for each of its boxes.
    is_own = (rois[:, :1].long() == torch.arange(x.shape[0])).to(x.dtype)
    strips = torch.einsum("kpnh,nchw->kcpw", rows.unsqueeze(2) * is_own[:, None, :, None], x)
    return torch.einsum("kcpw,kqw->kcpq", strips, columns)


# By name, since torchvision may not have been imported.
EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "torchvision::nms": non_maximum_suppression,
    "torchvision::roi_align": roi_align,
}
