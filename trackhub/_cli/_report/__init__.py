"""The page that `trackhub report` writes."""
