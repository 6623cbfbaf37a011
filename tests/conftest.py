import os

import pytest

pytest.register_assert_rewrite("contract")

# Two test workers on two cores: BLAS threads that spin would only slow each other down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the suite's time goes into compiling, which this shortens by a third.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.setdefault("MPLBACKEND", "agg")
