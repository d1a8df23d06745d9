"""A result that later parts are added into."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._layout import joined, rows


class Sum:
    """Rows that take several more parts are held in fp32 meanwhile. The rest stay in place."""

    def __init__(self, result: Tensor, coming: Sequence[range]) -> None:
        self.result, spans = result, sorted(filter(None, coming), key=lambda span: span.start)
        stretches: list[list[range]] = []  # of spans that overlap
        for span in spans if result.element_size() < 4 else ():
            if not stretches or span.start >= max(each.stop for each in stretches[-1]):
                stretches.append([])
            stretches[-1].append(span)
        crowded = [joined(each)[0] for each in stretches if len(each) > 2]
        self.wide = {span: rows(result, span).to(torch.float32) for span in crowded}

    def at(self, span: range) -> Tensor:
        for stretch, wide in self.wide.items():
            if span.start in stretch:
                return wide.narrow(0, span.start - stretch.start, len(span))
        return rows(self.result, span)

    def finish(self) -> Tensor:
        for stretch, wide in self.wide.items():
            rows(self.result, stretch).copy_(wide)
        return self.result
