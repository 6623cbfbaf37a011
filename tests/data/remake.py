"""Write the saved results that hold the file format, and what each gave when it was made.

    python tests/data/remake.py

Files that exist stay as they are. To add one for a released format, put a checkout of that release
first on PYTHONPATH.
"""

import json
import sys
from pathlib import Path

import pandas as pd

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))


def main():
    from released import CASES

    expected = json.loads((HERE / "format1.json").read_text())
    for name, case in CASES.items():
        result, x = case.analyze(), case.test[0]
        if name not in expected:
            result.save(HERE / f"format1_{name}.nc")
            expected[name] = {
                "x": x.to_dict("list") if isinstance(x, pd.DataFrame) else x.tolist(),
                "bound": result.bound,
                "quantile_bound": result.quantile_bound(0.1),
                "predict": result.predict(x).tolist(),
            }
            if result.classes is not None:
                expected[name]["predict_proba"] = result.predict_proba(x).tolist()
        more = result.extend(8)
        figures = {"bound": more.bound, "log_mass": more.log_mass, "log_mass_se": more.log_mass_se}
        expected[name].setdefault("extended", figures | {"target": more.target})
    (HERE / "format1.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
