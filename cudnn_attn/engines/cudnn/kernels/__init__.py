"""The kernels that only cuDNN's workarounds launch."""

from pathlib import Path

CSRC = Path(__file__).with_name("csrc")
