"""A stand-in for the TPU compiler's worker. It compiles nothing, and its answers are made up."""

import json
import os
import signal
import sys
import time
from pathlib import Path

PROGRAM = """ENTRY %main (x: f32[9,130]) -> f32[9,130] {
  %x = f32[9,130]{1,0:T(8,128)} parameter(0)
  ROOT %y = f32[9,130]{1,0:T(8,128)} all-gather(%x), channel_id=1
}"""

folder, role = Path(sys.argv[1]), os.getenv("STAND_IN_ROLE")
call = {
    "pid": os.getpid(),
    "request": json.loads((folder / "request.json").read_text()),
    "step_bytes": (folder / "step").stat().st_size,
    "variables": list(os.environ),
}
with open(os.environ["STAND_IN_LOG"], "a") as log:
    print(json.dumps(call), file=log)

answer = {"hbm_bytes": 2**30, "argument_bytes": 2**20, "hlo": PROGRAM}
if role == "die":
    os.kill(os.getpid(), signal.SIGKILL)
elif role == "hang":
    time.sleep(99)
elif role == "refuse":
    answer = {"rejected": "RESOURCE_EXHAUSTED: Ran out of memory on HBM (40.00G) exceeds (15.75G)"}
(folder / "answer.json").write_text(json.dumps(answer))
