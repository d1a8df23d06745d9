"""The public calls: their argument checks, the fast path, autograd and the custom operators."""
