"""`python -m benchmarks` lists the benchmarks, and `python -m benchmarks NAME [ARGS]` runs one."""

import ast
import importlib
import sys
from pathlib import Path

texts = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
names = [name for name, text in texts.items() if "\ndef main(" in text]
if len(sys.argv) > 1 and sys.argv[1] in names:
    importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:])
else:
    for name in names:
        print(f"{name:16} {ast.get_docstring(ast.parse(texts[name])).splitlines()[0]}")
    sys.exit(len(sys.argv) > 1)
