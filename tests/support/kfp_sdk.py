"""The kfp SDK, in an environment of its own, so that its dependencies do not bind mlrack's."""

import subprocess
import sys

from filelock import FileLock

from mlrack.paths import cache_dir

VERSION = "2.17.0"


def kfp_python():
    """An interpreter that can import kfp. It is installed into the cache once."""
    folder = cache_dir().resolve() / "tools" / f"kfp-{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not (folder / "installed").exists():
            subprocess.run(
                [sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True
            )
            pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
            subprocess.run([*pip, "--quiet", "--no-compile", f"kfp=={VERSION}"], check=True)
            (folder / "installed").touch()
    return folder / "bin/python"
