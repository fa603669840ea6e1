"""The compiler process: `python worker.py FOLDER` turns request.json and step into answer.json.

It may run in a separate environment, so it imports nothing from nbhelpers. TensorFlow's steps go
through interfaces that are private to JAX, which is why the versions are pinned.
"""

import json
import sys
from pathlib import Path
from typing import Any


def compile_one_core(text: str, core: Any) -> tuple[Any, Any, str]:
    """TensorFlow's step for one replica, as StableHLO."""
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    settings = compiler.get_compile_options(1, 1, device_assignment=np.array([[core.id]]))
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text)
        program = core.client.compile(module, xla_client.DeviceList((core,)), settings)
    hlo = program.hlo_modules()[0].to_string()
    return program.get_compiled_memory_stats(), program.cost_analysis(), hlo


def compile_whole_slice(step: bytes, devices: Any, plan: dict[str, Any]) -> tuple[Any, Any, str]:
    """A step that JAX exported. It takes the state and then the batch, and returns the state."""
    import jax
    from jax.experimental import mesh_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    exported = jax.export.deserialize(bytearray(step))
    grid = mesh_utils.create_device_mesh(plan["mesh"], devices, allow_split_physical_axes=True)
    mesh = Mesh(grid, plan["axes"])

    def sharding(spec: list[Any]) -> Any:
        axes = (tuple(axis) if isinstance(axis, list) else axis for axis in spec)
        return NamedSharding(mesh, PartitionSpec(*axes))

    state, batch = (list(map(sharding, plan[part])) for part in ("state", "batch"))
    new_state = state if plan["returns_state"] else sharding([])
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in exported.in_avals]
    with jax.enable_x64(any(each.dtype.itemsize == 8 for each in shapes)):
        program = (
            jax.jit(
                exported.call,
                in_shardings=(state, batch),
                out_shardings=(sharding([]), new_state),
                donate_argnums=0,
                keep_unused=True,
            )
            .lower(shapes[: len(state)], shapes[len(state) :])
            .compile()
        )
    return program.memory_analysis(), program.cost_analysis(), program.as_text()


def answer(step: bytes, topology: dict[str, Any], plan: dict[str, Any] | None) -> dict[str, Any]:
    import jax
    from jax.experimental import topologies

    topology = {k: tuple(v) if isinstance(v, list) else v for k, v in topology.items()}
    if plan is not None:  # A step that this jax cannot read must not pass for a rejected one.
        jax.export.deserialize(bytearray(step)).mlir_module()
    devices = topologies.get_topology_desc(platform="tpu", **topology).devices
    try:
        if plan is None:
            memory, cost, hlo = compile_one_core(step.decode(), devices[0])
        else:
            memory, cost, hlo = compile_whole_slice(step, devices, plan)
    except jax.errors.JaxRuntimeError as error:
        return {"rejected": str(error)}
    return {
        "replicas": len(devices),
        # Updated variables are both arguments and outputs, and are stored once.
        "hbm_bytes": memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes,
        "argument_bytes": memory.argument_size_in_bytes,
        "flops": cost.get("flops", 0.0),
        "bytes_accessed": cost.get("bytes accessed", 0.0),
        "hlo": hlo,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    (folder / "answer.json").write_text(
        json.dumps(answer((folder / "step").read_bytes(), **request))
    )
