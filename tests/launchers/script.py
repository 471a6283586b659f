"""Knows nothing of its launcher. Each rank writes what it found into the folder it is given."""

import json
import sys
from pathlib import Path

import numpy as np

import jaccl

with jaccl.init() as world:
    total = world.all_sum(np.arange(3) * 10 ** world.rank())
    found = [world.size(), world.transport, world.topology.kind, total.tolist()]
    Path(sys.argv[1], f"{world.rank()}.json").write_text(json.dumps(found))
