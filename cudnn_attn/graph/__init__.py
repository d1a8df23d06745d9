"""From a problem to a `cudnn.pygraph`, and nothing else."""
