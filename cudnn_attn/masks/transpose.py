"""A mask's toggles along its other axis, without its dense form."""

import torch

from cudnn_attn.kernels.masks import transpose_toggles
from cudnn_attn.masks.toggles import USUAL_WIDTH, Toggles, concatenated, listed

_BLOCK = 256


def transposed(toggles: Toggles, limit: int) -> Toggles | None:
    """None if some line would need more than `limit` toggles. It reads the device."""
    if not toggles.at.is_cuda:
        return _in_pytorch(toggles, limit)
    at, size, by_row, causal = toggles
    options = {"limit": limit, "causal": causal, "by_row": not by_row}
    flipped, most = transpose_toggles(at, size, room=USUAL_WIDTH, **options)  # type: ignore[arg-type]
    if most > limit:
        return None
    if most > USUAL_WIDTH:
        flipped, _ = transpose_toggles(at, size, room=most, **options)  # type: ignore[arg-type]
    return Toggles(flipped[..., : max(most, 1)], at.shape[2], not by_row, causal)


def _in_pytorch(toggles: Toggles, limit: int) -> Toggles | None:
    """As the kernel does it: a block of new lines reads only the old lines that differ there."""
    at, size, by_row, causal = toggles
    lines, line = at.shape[2], toggles.lines()[:, 0]
    before = at.roll(1, 2)
    least, most = torch.minimum(at, before), torch.maximum(at, before).where(at != before, 0)
    parts = []
    for first in range(0, size, _BLOCK):
        mine = torch.arange(first, min(first + _BLOCK, size), dtype=torch.int32, device=at.device)
        differs = ((least < first + _BLOCK) & (most > first)).any((0, 1, 3)) | (line == 0)
        differs[first : first + _BLOCK] |= causal
        positions, mine = line[differs], mine[:, None]
        seen = toggles._replace(at=at[:, :, differs]).parity(mine[:, 0]).mT
        if causal and by_row:  # a column starts at the diagonal
            seen, positions = seen | (positions < mine), positions.where(positions > mine, 0)
        elif causal:  # and a row ends there
            positions = positions.where(positions <= mine, lines)
        parts.append(Toggles(listed(positions, seen, lines), lines, not by_row, causal))
        if parts[-1].at.shape[3] > limit:
            return None
    return concatenated(parts, 2)
