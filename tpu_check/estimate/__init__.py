"""What a step would need on a TPU, worked out from its traced program, with no compiler.

    program.py    reads the program into one list of ops
    sharding.py   finds how each array is split over the chips
    kernels.py    decides which arrays are stored, and in what order they are made
    memory.py     adds up those that are alive together
    speed.py      times the kernels, and links.py the exchanges between chips
    remedies.py   asks memory.py again about variations of a step that does not fit

No rule looks at a model's name or class. `python -m benchmarks.accuracy` measures their error.
"""
