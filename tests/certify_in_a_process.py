"""Prints certificates as JSON. A port and a rank after the names make it one of two processes."""

import json
import sys

import datasets
import jax

import pacjax
from pacjax import priors


def certificates(names):
    x, y, test = datasets.teacher(60, 3)
    many_x, many_y, _ = datasets.teacher(300, 3)  # several chunks
    cases = {
        "direct": (priors.linear(), {}),
        "annealed": (priors.mlp((4,)), {"tolerance": 0}),
        "gp": (priors.rbf(3.0), {}),
        "variational": (priors.mlp((4,)), {"method": "variational", "prior_fraction": 0.3}),
        "gaussian": (priors.tables()["sparse"], {}),
    }
    found = {}
    for name in names.split(","):
        prior, options = cases[name]
        # Three more runs make a count that divides among neither two nor four.
        rows = (many_x, many_y) if name == "gaussian" else (x, y)
        result = pacjax.analyze(prior, *rows, test=test, effort=0.1, **options).extend(3)
        found[name] = [result.bound, result.test_loss, *result.run_log_masses]
    return found


if __name__ == "__main__":
    if len(sys.argv) > 2:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(sys.argv[3]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    print(json.dumps({"devices": jax.device_count(), "found": certificates(sys.argv[1])}))
