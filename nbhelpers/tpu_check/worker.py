"""The compiler process: `python worker.py FOLDER` turns step.mlir into answer.json.

It may run in a separate environment, so it imports nothing from nbhelpers. The JAX interfaces
that it uses are private, which is why the versions are pinned.
"""

import json
import sys
from pathlib import Path
from typing import Any


def compile_step(text: str, topology: str, options: dict[str, Any]) -> dict[str, Any]:
    import jax
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir
    from jax.experimental import topologies

    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    devices = topologies.get_topology_desc(topology, "tpu", **options).devices
    core = devices[0]
    settings = compiler.get_compile_options(1, 1, device_assignment=np.array([[core.id]]))
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(text)
            program = core.client.compile(module, xla_client.DeviceList((core,)), settings)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            return {"rejected": str(error)}
    memory, cost = program.get_compiled_memory_stats(), program.cost_analysis()
    return {
        "replicas": len(devices),
        # Updated variables are both arguments and outputs, and are stored once.
        "hbm_bytes": memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes,
        "flops": cost.get("flops", 0.0),
        "bytes_accessed": cost.get("bytes accessed", 0.0),
        "hlo": program.hlo_modules()[0].to_string(),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    answer = compile_step((folder / "step.mlir").read_text(), **request)
    (folder / "answer.json").write_text(json.dumps(answer))
