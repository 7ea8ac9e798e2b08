"""How long the plugin waits for W&B, and how often it asks. All in seconds."""

PATIENCE = 20.0
"""For the SDK to open a run or to write its file, after which trackhub's own retrying takes over."""
LAG = 300.0
"""By how much the server's answers may be behind what it was sent."""
REQUEST_TIMEOUT = 10.0
ASK_EVERY = 60.0
"""Between two queries of a run that nobody is waiting for."""
WRITE_EVERY = 0.5
"""Between two writes of the SDK to its run file. Each costs CPU time, also in an idle run."""
