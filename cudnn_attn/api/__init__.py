"""The public calls: their argument checks, the fast path, autograd and the custom operators."""

from cudnn_attn.api import released_operators as released_operators  # it registers them
