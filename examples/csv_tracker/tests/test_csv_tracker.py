from trackhub_csv import CsvTracker

from trackhub.testing import TrackerConformance


class TestCsvTracker(TrackerConformance):
    tracker = CsvTracker
