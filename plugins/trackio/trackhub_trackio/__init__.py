"""The trackio tracker for trackhub."""
