"""Decoding affinity maps into boxes and masks (appendix C.3).

A map of cosines is first interpolated, and an *activation* turns it into what the paper calls
*active values*, in 0..1. A mask is a threshold on those values, and a box is the result of a search
among them. `decode_boxes` compares the activations.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.ops.exact_search import search_exact
from vlc_mm.ops.push_search import search_push

# The value of sigmoid(2 * cosine) at a cosine of -1.
SIGMOID_FLOOR = 1 / (1 + math.exp(2))
# The fraction of a map's range that counts as background: at most for 'trimmed', and for 'peaks'.
MAX_TRIMMED_FLOOR = 0.3
PEAKS_FLOOR = 0.35


def _apply_sigmoid(cosines: Tensor) -> Tensor:
    return (2 * cosines).sigmoid_()


def _rescale_sigmoid(cosines: Tensor) -> Tensor:
    """Stretch the range that the sigmoid can reach, 0.119..0.881, to 0..1."""
    return ((_apply_sigmoid(cosines) - SIGMOID_FLOOR) / (1 - 2 * SIGMOID_FLOOR)).clamp(0, 1)


def _stretch_min_max(cosines: Tensor) -> Tensor:
    """Stretch each map's own range, after the sigmoid, to 0..1. A flat map becomes zeros."""
    values = _apply_sigmoid(cosines)
    values -= values.amin(dim=(1, 2), keepdim=True)
    span = values.amax(dim=(1, 2), keepdim=True)
    # Stretching a flat map would only magnify the rounding errors of the interpolation.
    return values.div_(span.where(span > 1e-6, torch.inf))


def _subtract_floor(values: Tensor, floor: Tensor | float) -> Tensor:
    """Stretch `floor`..1 to 0..1 in place, and zero what lies below."""
    return values.sub_(floor).div_(1 - floor).clamp_(min=0)


def _trim_background(cosines: Tensor) -> Tensor:
    """Stretch each map to 0..1, and remove the noise in its background.

    Measured from its lowest outlier, a noisy background adds up to more than a small object. The
    lower quartile lies in the background, and the noise reaches about twice as high. A clean map
    loses nothing.
    """
    values = _stretch_min_max(cosines)
    cells = values.flatten(1)
    quartile = cells.kthvalue(cells.shape[1] // 4 + 1, dim=1).values
    return _subtract_floor(values, (2 * quartile).clamp(max=MAX_TRIMMED_FLOOR).view(-1, 1, 1))


def _keep_peaks(cosines: Tensor) -> Tensor:
    return _subtract_floor(_stretch_min_max(cosines), PEAKS_FLOOR)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    'trimmed': _trim_background,
    'peaks': _keep_peaks,
    'minmax': _stretch_min_max,
    'rescaled': _rescale_sigmoid,
    'sigmoid': _apply_sigmoid,
    'relu': torch.relu,
}


def compute_active_values(
    affinity: Tensor, size: tuple[int, int], activation: str, check_finite: bool = True
) -> Tensor:
    """Interpolate cosine maps bilinearly to `(N, *size)`, and apply the activation.

    On a GPU, `check_finite` waits for the device.
    """
    if affinity.ndim != 3 or 0 in affinity.shape[1:]:
        raise InputError(f'Affinity maps have shape {[*affinity.shape]}. Give (N, rows, columns).')
    if activation not in ACTIVATIONS:
        raise InputError(f'Unknown activation {activation!r}. Use one of {list(ACTIVATIONS)}.')
    if check_finite and not affinity.isfinite().all():
        raise InputError('An affinity map holds NaN or infinity. Check that training converged.')
    # In this order the sigmoid sharpens the edges that the interpolation blurs.
    planes = affinity.detach().float()[:, None]
    return ACTIVATIONS[activation](F.interpolate(planes, size=size, mode='bilinear')[:, 0])


def compute_search_grid(
    affinity: Tensor, image_size: tuple[int, int], step: float, activation: str
) -> Tensor:
    """Compute the active values that a box search runs on. See `decode_boxes` for the arguments.

    Returns:
        A float32 CPU tensor `(N, rows, columns)` in 0..1, whose cells are about `step` pixels wide.
    """
    rows, columns = (max(1, round(side / step)) for side in image_size)
    # The search runs on the CPU, and the maps are far smaller to move than their grids.
    return compute_active_values(affinity.cpu(), (rows, columns), activation)


def check_image_size(image_size: tuple[int, int]) -> None:
    """Raise an `InputError` unless `image_size` is a positive (height, width)."""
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
    """Find the single best box in each affinity map.

    Each map is interpolated bilinearly to a grid with cells of `step` pixels. An activation
    converts the cosines to values from 0 to 1. The search then maximizes
    `S / (tightness * area + C - S)`, where S is the sum inside the box and C is the sum of the
    whole map (equation 10 of the paper). The search runs on the CPU.

    The paper does not specify the activation, and the choice strongly affects the boxes:

    - 'sigmoid' is `sigmoid(2 * cosine)`. It never falls below 0.119, so the background can outweigh
      a small object.
    - 'rescaled' is 'sigmoid' with its range of 0.119 to 0.881 rescaled to 0 to 1.
    - 'relu' is `max(cosine, 0)`. It fails when an uncertain model's cosines are mostly negative.
    - 'minmax' is 'sigmoid' with each map's own minimum and maximum rescaled to 0 and 1. A noisy
      background can still outweigh a small object.
    - 'trimmed' starts from 'minmax', subtracts twice the map's lower quartile or 0.3, whichever is
      smaller, and rescales again. This removes background noise and leaves a clean map unchanged.
    - 'peaks' is like 'trimmed', but always subtracts 0.35. It suits untrained SigLIP.

    A box is returned even if the object is absent. Use `decode_instances` to allow for absence.

    Args:
        affinity: Cosine maps `(N, rows, columns)` from -1 to 1. Each map covers the whole image.
        image_size: The image's (height, width) in pixels.
        method: 'exact' finds the global maximum, by Dinkelbach's iteration with branch and bound.
            Among equally good boxes, it returns the topmost. 'push' is the paper's greedy Algorithm
            1, which moves one edge inward at a time. It stops when four moves in a row fail to
            improve the box.
        step: The distance in pixels between candidate edges. It is adjusted so that a whole number
            of steps covers the image.
        order: The order in which 'push' tries the top, left, bottom and right edges.
        tightness: The weight of a box's area in the criterion. Values above 1 give smaller boxes.
        activation: One of the activations above.

    Returns:
        Float32 boxes `(N, 4)` as (x1, y1, x2, y2) in pixels, on the device of `affinity`. A
            constant map gives the whole image.

    Raises:
        InputError: If an option is invalid, or a map is malformed or not finite.
    """
    check_image_size(image_size)
    if method not in ('exact', 'push'):
        raise InputError(f"Unknown decoding method {method!r}. Use 'exact' or 'push'.")
    if sorted(order) != sorted('TLBR'):
        raise InputError(f"order is {order!r}. Give each of T, L, B and R once, as in 'TRBL'.")
    if step <= 0 or tightness <= 0:
        raise InputError(f'step is {step} and tightness is {tightness}. Both must be positive.')
    height, width = image_size
    values = compute_search_grid(affinity, image_size, step, activation)
    rows, columns = values.shape[1:]
    if method == 'push':
        cells = search_push(values, order, tightness)
    else:
        cells = search_exact(values, tightness)
    boxes = cells * values.new_tensor([width, height] * 2) / values.new_tensor([columns, rows] * 2)
    return boxes.to(affinity.device)


def decode_masks(
    affinity: Tensor,
    image_size: tuple[int, int],
    threshold: float = 0.5,
    *,
    activation: str = 'minmax',
) -> Tensor:
    """Find the pixels that each affinity map highlights.

    Args:
        affinity: Cosine maps `(N, rows, columns)` in -1..1, each spanning the whole image.
        image_size: (height, width) in pixels.
        threshold: A pixel belongs to the mask if its value after the activation is above this.
        activation: As in `decode_boxes`.

    Returns:
        Boolean masks `(N, height, width)`, on the device of `affinity`.
    """
    check_image_size(image_size)
    return compute_active_values(affinity, (image_size[0], image_size[1]), activation) > threshold
