"""Every engine, by the name that `engine=` takes."""

from cudnn_attn.engines.base import Engine
from cudnn_attn.engines.cudnn.engine import CudnnEngine
from cudnn_attn.engines.flex.engine import FlexEngine
from cudnn_attn.engines.native import sm80, sm90
from cudnn_attn.engines.native.engine import NativeEngine
from cudnn_attn.engines.reference import ReferenceEngine
from cudnn_attn.engines.torch.engine import TorchEngine

CUDNN, FLEX = CudnnEngine(), FlexEngine()
SM90, SM80 = NativeEngine(sm90.SM90), NativeEngine(sm80.SM80)
TORCH, REFERENCE = TorchEngine(), ReferenceEngine()
_ALL: tuple[Engine, ...] = (CUDNN, SM90, SM80, FLEX, TORCH, REFERENCE)
ENGINES = {engine.name: engine for engine in _ALL}

# The safety nets: `CUDNN_ATTN_STRICT=1` forbids them on a GPU, and `tune` does not time them.
FALLBACKS = (TORCH.name, REFERENCE.name)
