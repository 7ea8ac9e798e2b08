"""Finding the tracker's runs for `trackhub import`."""
