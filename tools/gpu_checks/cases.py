"""Running the cases of one check, so that a failure does not hide the later ones."""

import re
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor


def run_cases(
    cases: Mapping[str, Callable[[], str | None]], pattern: str, thread_count: int = 1
) -> list[str]:
    """Run the cases whose names match `pattern`, and return the names of those that raised."""

    def run_case(name: str) -> bool:
        try:
            print(f"{name}: {cases[name]() or 'passed'}", flush=True)
        except Exception:
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-1)}", flush=True)
            return False
        return True

    names = [name for name in cases if re.search(pattern, name)]
    with ThreadPoolExecutor(thread_count) as pool:
        outcomes = zip(names, pool.map(run_case, names), strict=True)
        return [name for name, has_passed in outcomes if not has_passed]
