"""Runs a reader's unmodified script on logical CPU devices, with its training cut short.

| Module | Job |
| --- | --- |
| `launch`, `report`, `job` | The caller's process: checks the arguments, and gets the report |
| `warden`, `guard` | The process in between: judges the script's system calls, and cleans up |
| `confinement`, `kernel` | The script's process gives up its rights, and proves it |
| `refusals` | Find the line behind each write and connection that was refused |
| `child`, `notebook`, `imports`, `crashes` | Run the script, and step in as libraries load |
| `stage` | What every part shares: the slice, the script's lines and the findings |
| `shadow`, `writers` | Send what the script writes to scratch space, so that it can go on |
| `on_jax`, `on_tensorflow` | Put logical devices in the TPU's place |
| `on_keras`, `calls`, `feed` | Cut `fit` and its kin to a few batches |
| `review`, `not_finite` | Judge those calls, by preflight's rules |
| `loops`, `steps` | Cut a training loop of the script's own |
| `own_jax`, `own_tensorflow` | Find the program and the batches of that loop's step |
"""
