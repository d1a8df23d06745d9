"""Every engine, by the name that `engine=` takes."""

from cudnn_attn.engines.base import Engine
from cudnn_attn.engines.cudnn.engine import CudnnEngine
from cudnn_attn.engines.flex.engine import FlexEngine
from cudnn_attn.engines.reference import ReferenceEngine

CUDNN, FLEX, REFERENCE = CudnnEngine(), FlexEngine(), ReferenceEngine()
_ALL: tuple[Engine, ...] = (CUDNN, FLEX, REFERENCE)
ENGINES = {engine.name: engine for engine in _ALL}

# The safety nets: `CUDNN_ATTN_STRICT=1` forbids them on a GPU, and `tune` does not time them.
FALLBACKS = (REFERENCE.name,)
