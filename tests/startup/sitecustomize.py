"""Python runs this in each process that a test starts. It saves a third of the process's time.

Importing torch and OpenMMLab creates about a million objects, which the garbage collector would
walk again and again, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
