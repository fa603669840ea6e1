"""The command line, the notebook runner and the exporter. No lesson imports these."""
