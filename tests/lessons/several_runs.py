"""`python several_runs.py LESSON RUNS` runs a lesson several times, and imports KerasHub once.

RUNS is a JSON list. Each run may have `parameters`, an `edit` of the source as [old, new], the tag
of the cell to run `until`, and an expression to `show`. reports.json gets each value, or the
message of the lesson's refusal. The slow estimates for Gemma are left out.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
os.environ["MPLBACKEND"] = "agg"

import nbhelpers
from nbhelpers.tools.lessons import cells_of
from scripts.cells import execute, twin_of


def report(parameters, edit=("", ""), until=None, show="None"):
    first, *others = cells_of(twin_of(sys.argv[1]), "code")
    assert any(edit[0] in cell.source for cell in others), edit
    execute(first.source, names := {"estimates": {}, "reports": {}})
    names |= parameters
    try:
        for cell in others:
            if "def gemma(" not in cell.source and "reports = {" not in cell.source:
                execute(cell.source.replace(*edit), names)
            if until in cell.metadata.get("tags", []):
                break
    except (nbhelpers.DataError, nbhelpers.CheckpointError) as error:
        return str(error)
    return eval(show, names)


reports = [report(**each) for each in json.loads(sys.argv[2])]
Path("reports.json").write_text(json.dumps(reports, default=lambda value: value.tolist()))
