"""From affinity maps to boxes and masks (appendix C.3)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.ops.box_search import exact, push

_FLOOR = 1 / (1 + math.exp(2))
# Shares of a map's range: the most that 'trimmed' takes for background, and what 'peaks' takes.
MOST_TRIMMED, PEAKS_FLOOR = 0.3, 0.35


def _sigmoid(cosines: Tensor) -> Tensor:
    return (2 * cosines).sigmoid_()


def _rescaled(cosines: Tensor) -> Tensor:
    return ((_sigmoid(cosines) - _FLOOR) / (1 - 2 * _FLOOR)).clamp(0, 1)


def _min_max(cosines: Tensor) -> Tensor:
    values = _sigmoid(cosines)
    values -= values.amin(dim=(1, 2), keepdim=True)
    span = values.amax(dim=(1, 2), keepdim=True)
    # Stretching a flat map would only magnify the rounding errors of the interpolation.
    return values.div_(span.where(span > 1e-6, torch.inf))


def _above(values: Tensor, floor: Tensor | float) -> Tensor:
    return values.sub_(floor).div_(1 - floor).clamp_(min=0)


def _trimmed(cosines: Tensor) -> Tensor:
    """Measured from its lowest outlier, a noisy background adds up to more than a small object.

    The lower quartile lies in the background, and the noise reaches about twice as high. A clean
    map loses nothing.
    """
    values = _min_max(cosines)
    cells = values.flatten(1)
    quartile = cells.kthvalue(cells.shape[1] // 4 + 1, dim=1).values
    return _above(values, (2 * quartile).clamp(max=MOST_TRIMMED).view(-1, 1, 1))


def _peaks(cosines: Tensor) -> Tensor:
    return _above(_min_max(cosines), PEAKS_FLOOR)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    'trimmed': _trimmed,
    'peaks': _peaks,
    'minmax': _min_max,
    'rescaled': _rescaled,
    'sigmoid': _sigmoid,
    'relu': torch.relu,
}


def active_values(affinity: Tensor, size: tuple[int, int], activation: str) -> Tensor:
    """Cosine maps interpolated bilinearly to `(N, *size)`, then turned into values in 0..1."""
    if affinity.ndim != 3 or 0 in affinity.shape[1:]:
        raise InputError(f'Affinity maps have shape {[*affinity.shape]}. Give (N, rows, columns).')
    if activation not in ACTIVATIONS:
        raise InputError(f'Unknown activation {activation!r}. Use one of {[*ACTIVATIONS]}.')
    if not affinity.isfinite().all():
        raise InputError('An affinity map holds NaN or infinity. Check that training converged.')
    # In this order the sigmoid sharpens the edges that the interpolation blurs.
    planes = affinity.detach().float()[:, None]
    return ACTIVATIONS[activation](F.interpolate(planes, size=size, mode='bilinear')[:, 0])


def search_grid(
    affinity: Tensor, image_size: tuple[int, int], step: float, activation: str
) -> Tensor:
    """The active values of cells of about `step` pixels."""
    rows, columns = (max(1, round(side / step)) for side in image_size)
    # The maps are far smaller than their grids, and the search runs on the host.
    return active_values(affinity.cpu(), (rows, columns), activation)


def _check_size(image_size: tuple[int, int]) -> None:
    if len(image_size) != 2 or min(image_size) <= 0:
        raise InputError(f'image_size is {image_size}. Give (height, width) in pixels.')


def decode_boxes(
    affinity: Tensor,
    image_size: tuple[int, int],
    method: str = 'exact',
    *,
    step: float = 4,
    order: str = 'TLBR',
    tightness: float = 1.0,
    activation: str = 'trimmed',
) -> Tensor:
    """Find the box that each affinity map highlights.

    Args:
        affinity: Cosine maps `(N, rows, columns)` in -1..1, each spanning the whole image.
        image_size: (height, width) in pixels.
        method: 'exact' for the criterion's global maximum, 'push' for the paper's Algorithm 1.
        step: Pixels between candidate edges, adjusted so that whole steps span the image.
        order: The order in which 'push' tries the top, left, bottom and right edges.
        tightness: The weight of a box's area in the criterion. Above 1, boxes shrink.
        activation: How cosines become the criterion's active values: 'trimmed', 'peaks',
            'minmax', 'rescaled', 'sigmoid' or 'relu'. docs/grounding.md defines them.

    Returns:
        `(N, 4)` float32 xyxy boxes in pixels, on the device of `affinity`. A flat map gives the
        whole image.
    """
    _check_size(image_size)
    if method not in ('exact', 'push'):
        raise InputError(f"Unknown decoding method {method!r}. Use 'exact' or 'push'.")
    if sorted(order) != sorted('TLBR'):
        raise InputError(f"order is {order!r}. Give each of T, L, B and R once, as in 'TRBL'.")
    if step <= 0 or tightness <= 0:
        raise InputError(f'step is {step} and tightness is {tightness}. Both must be positive.')
    height, width = image_size
    values = search_grid(affinity, image_size, step, activation)
    rows, columns = values.shape[1:]
    cells = push(values, order, tightness) if method == 'push' else exact(values, tightness)
    boxes = cells * values.new_tensor([width, height] * 2) / values.new_tensor([columns, rows] * 2)
    return boxes.to(affinity.device)


def decode_masks(
    affinity: Tensor,
    image_size: tuple[int, int],
    threshold: float = 0.5,
    *,
    activation: str = 'minmax',
) -> Tensor:
    """Boolean masks `(N, height, width)`: the pixels whose active value exceeds `threshold`."""
    _check_size(image_size)
    return active_values(affinity, (image_size[0], image_size[1]), activation) > threshold
