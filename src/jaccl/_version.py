"""The package's version, and the wire protocol's."""

VERSION = "0.1.0"

# Raise this with any change to the rendezvous, the frames or the schedules.
PROTOCOL = 5
