"""How soon the failover of `examples/postgres` begins after the primary's death, in each state of an upgrade.

`python -m benchmarks.failover` runs the example's failover tests, which record the time until the failover's
first step has fenced the old primary. It exits with 1 if a test fails or a time is over the target.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

EXAMPLE = Path(__file__).parent.parent / "examples" / "postgres"
# The example's grace period, and 5 s more.
TARGET = 10.0


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-k", "failover", f"--junitxml={report}", "-o", "junit_family=xunit1"]
        failed = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=EXAMPLE).returncode
        times = {
            case.attrib["name"].partition("[")[2].rstrip("]"): float(found.attrib["value"])
            for case in ElementTree.parse(report).iter("testcase")
            for found in case.iter("property")
        }
    for state, seconds in times.items():
        print(f"{state:<14}{seconds:5.1f} s   target {TARGET:.0f} s")
    return int(bool(failed) or max(times.values()) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
