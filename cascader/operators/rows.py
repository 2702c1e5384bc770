"""The names of the two Parts through which an application exchanges rows with a running model."""

ROW_SOURCE, ROW_SINK = ROW_OPS = ("row_source", "row_sink")
PAUSE = "pause"  # a CPU step that only ends one call of the driver and starts the next
