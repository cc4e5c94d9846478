"""Lines for a script that `Box.train` runs in a fork, where a new Python would take seconds."""

# LD_LIBRARY_PATH is read only as a process starts.
LOAD_THE_STAND_IN = (
    "import ctypes, pynvml; "
    "pynvml.nvmlLib = ctypes.CDLL(os.environ['LD_LIBRARY_PATH'] + '/libnvidia-ml.so.1')"
)
# With GPUWATCH=0 among the box's variables, the prelude's watch() has done nothing.
WATCH_NOW = "del os.environ['GPUWATCH']; gpuwatch.watch()"
