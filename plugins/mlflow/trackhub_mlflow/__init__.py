"""The MLflow tracker for trackhub."""

from trackhub_mlflow._tracker import MLflowTracker

__all__ = ["MLflowTracker"]
