"""Run every benchmark, each in a process of its own, and print their tables. Arguments pick scripts by name."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    for script in sorted(Path(__file__).parent.glob("s*_*.py")):
        if len(sys.argv) == 1 or any(word in script.stem for word in sys.argv[1:]):
            print(f"\n## {script.stem}", flush=True)
            subprocess.run([sys.executable, script], check=True)
