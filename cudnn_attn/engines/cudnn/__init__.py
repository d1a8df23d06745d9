"""The `cudnn` engine: cuDNN SDPA graphs, behind a table of workarounds."""
