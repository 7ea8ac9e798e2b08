"""The TensorBoard tracker for trackhub."""

from trackhub_tensorboard._tracker import TensorBoardTracker

__all__ = ["TensorBoardTracker"]
