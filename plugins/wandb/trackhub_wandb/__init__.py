"""The Weights & Biases tracker for trackhub."""

from trackhub_wandb._tracker import WandbTracker

__all__ = ["WandbTracker"]
