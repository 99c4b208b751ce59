"""MLX checkpoints, which mlx-lm runs."""

from samebits.targets.mlx.target import MlxTarget

TARGET = MlxTarget()
