import os
import sys

# These take minutes, so scripts/check_windows.sh and scripts/check_arm.sh start them in their rigs.
_RUNS = {
    "on_windows": sys.platform == "win32",
    "beside_windows": sys.platform == "linux" and "QAIRT_TEST_WINE" in os.environ,
    "on_arm": "QAIRT_TEST_ARM" in os.environ,
}
collect_ignore = [folder for folder, runs in _RUNS.items() if not runs]
