"""Installs one wheel beside each supported TensorFlow in turn, and checks it there."""

import os
import pathlib
import subprocess
import sys
import tempfile
import venv

ROOT = pathlib.Path(__file__).parents[1]
TENSORFLOWS = ["tensorflow==2.20.*", "tensorflow==2.21.*", "tensorflow==2.22.*", "tensorflow-cpu"]
# What leans on TensorFlow's private parts, and the packages that those tests need.
TESTS = [f"{ROOT}/tests/tf/test_{name}.py" for name in ("debugging", "portable", "xla")]
TESTS.append(f"{ROOT}/tests/test_stored.py")
TOOLS = ["ai-edge-litert", "cuda-pathfinder", "matplotlib", "pytest", "scipy"]


def passes(wheel: pathlib.Path, tensorflow: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        environment = {**os.environ, "GRADSMITH_CACHE": f"{folder}/cache"}
        commands = [
            ["pip", "install", "--quiet", tensorflow, *TOOLS],
            ["pip", "install", "--quiet", "--no-deps", str(wheel)],
            ["gradsmith", "check"],
            ["pytest", "--quiet", "--noconftest", "--disable-warnings", *TESTS],
        ]
        python = [f"{folder}/bin/python", "-m"]
        runs = (subprocess.run(python + words, cwd=folder, env=environment) for words in commands)
        return not any(run.returncode for run in runs)


def main() -> int:
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, str(ROOT)]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        (wheel,) = pathlib.Path(folder).glob("*.whl")
        for tensorflow in sys.argv[1:] or TENSORFLOWS:
            print(f"\n{tensorflow}", flush=True)
            if not passes(wheel, tensorflow):
                failed.append(tensorflow)
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nAll passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
