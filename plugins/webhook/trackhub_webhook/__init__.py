"""The webhook tracker for trackhub."""

from trackhub_webhook._tracker import WebhookTracker

__all__ = ["WebhookTracker"]
