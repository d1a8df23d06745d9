"""From a `GraphSpec` to a `cudnn.pygraph`, and nothing else."""
