"""Every engine, by the name that `engine=` takes."""

from cudnn_attn.engines.base import Engine
from cudnn_attn.engines.cudnn.engine import CudnnEngine
from cudnn_attn.engines.flex.engine import FlexEngine
from cudnn_attn.engines.native.sm90 import Sm90Engine
from cudnn_attn.engines.reference import ReferenceEngine
from cudnn_attn.engines.torch.engine import TorchEngine

CUDNN, SM90, FLEX = CudnnEngine(), Sm90Engine(), FlexEngine()
TORCH, REFERENCE = TorchEngine(), ReferenceEngine()
_ALL: tuple[Engine, ...] = (CUDNN, SM90, FLEX, TORCH, REFERENCE)
ENGINES = {engine.name: engine for engine in _ALL}

# The safety nets: `CUDNN_ATTN_STRICT=1` forbids them on a GPU, and `tune` does not time them.
FALLBACKS = (TORCH.name, REFERENCE.name)
