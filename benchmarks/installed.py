"""Installs a wheel and a git URL outside the checkout, and runs the demo from each."""

import json
import subprocess
import sys
import time
import venv
from pathlib import Path
from sysconfig import get_path

from harness import parser, print_table, workspace

CHECKOUT = Path(__file__).resolve().parents[1]


def timed(*command: object, folder: Path) -> tuple[float, bytes]:
    started = time.monotonic()
    printed = subprocess.check_output([str(word) for word in command], cwd=folder)
    return time.monotonic() - started, printed


def try_out(source: str, folder: Path, *, borrow_libraries: bool) -> list[str]:
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / "bin"
    if borrow_libraries:
        # A plain path, so the .pth file of an editable install in there is not followed.
        [packages] = folder.glob("env/lib/*/site-packages")
        (packages / "libraries.pth").write_text(get_path("purelib"))
    only = ["--no-deps", "--ignore-installed"] if borrow_libraries else []
    timed(programs / "pip", "install", "--quiet", *only, source, folder=folder)
    _, where = timed(
        programs / "python", "-c", "import automl; print(automl.__file__)", folder=folder
    )
    if not where.decode().startswith(str(folder)):
        sys.exit(f"automl was imported from {where.decode()}")
    helps = sorted(timed(programs / "automl", "--help", folder=folder)[0] for _ in range(5))
    seconds, printed = timed(programs / "automl", "demo", "--json", folder=folder)
    return [f"{helps[2]:.2f} s", f"{seconds:.0f} s", f"{json.loads(printed)['best']['score']:.2%}"]


def main() -> None:
    with workspace(parser(__doc__).parse_args().keep) as folder:
        url = f"git+{CHECKOUT.as_uri()}"
        timed(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url, folder=folder)
        [wheel] = folder.glob("*.whl")
        # The wheel brings its own dependencies, which shows that they are all declared.
        rows = [
            ["wheel", *try_out(f"{wheel}[cpu]", folder / "wheel", borrow_libraries=False)],
            ["git URL", *try_out(url, folder / "git", borrow_libraries=True)],
        ]
    print_table(["installed from", "--help", "demo", "delivered"], rows)


if __name__ == "__main__":
    main()
