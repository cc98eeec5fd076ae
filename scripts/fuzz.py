"""Fuzzes foveate's own parsers, which may raise only the errors that their targets expect.

pip install atheris
python -m scripts.fuzz [--seconds SECONDS] [TARGET ...]

It continues after a finding, saves the input of each distinct one, and then exits with status 1.
An input that needs more than the CPU or memory limit is a finding too.
"""

import argparse
import importlib
import os
import pkgutil
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["foveate"], enable_loader_override=False):
    from foveate.media import converters
    from tests.fuzzing.targets import TARGETS

    # A module that is imported on first use would not be instrumented.
    importlib.import_module("foveate.media.metadata")
    for module in pkgutil.walk_packages(converters.__path__, f"{converters.__name__}."):
        importlib.import_module(module.name)

MAX_INPUT_BYTES = 2**20
MAX_INPUT_CPU_SECONDS = 3
MAX_ADDRESS_SPACE_BYTES = 3 * 2**30


class CpuTimeout(BaseException):
    """It is not an `Exception`, so that the parser cannot catch it."""


def raise_timeout(*_):
    raise CpuTimeout


def describe_error(error):
    """Return the error's type and the innermost line of foveate that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if "/src/foveate/" in f.filename), frames[-1])
    return f"{type(error).__name__} at {frame.filename.rpartition('foveate/')[2]}:{frame.lineno}"


def fuzz_target(name, cpu_seconds, output_directory):
    """Fuzz one target, and exit the process, since libFuzzer does not return."""
    target, findings, execution_count = TARGETS[name], set(), 0
    (corpus_directory := output_directory / name).mkdir()
    for index, seed in enumerate(seeds := list(target.make_seeds())):
        (corpus_directory / str(index)).write_bytes(seed)
    deadline = time.process_time() + cpu_seconds

    def mutate_input(data, max_size, seed):
        rng = random.Random(seed)
        if not data or len(data) > 2 * max(map(len, seeds)) + 20_000:
            data = rng.choice(seeds)
        # libFuzzer's own mutations insert the constants that the parser compares its input with.
        if len(data) < 5000 and not data.startswith(b"PK") and rng.random() < 0.2:
            return atheris.Mutate(data, min(max_size, 5000))
        mutated = data
        for _ in range(rng.choice([1, 2, 4, 8])):
            mutated = target.mutate(mutated, rng)
        return mutated if len(mutated) <= max_size else data

    def parse_input(data):
        nonlocal execution_count
        if time.process_time() > deadline:
            print(f"{name}: {execution_count:,} executions, {len(findings)} findings", flush=True)
            os._exit(bool(findings))
        execution_count += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_INPUT_CPU_SECONDS)
            target.parse(data if data.strip() else seeds[0])  # libFuzzer starts with blank input.
        except (Exception, CpuTimeout) as error:
            if (description := describe_error(error)) not in findings:
                findings.add(description)
                (path := output_directory / f"{name}-{len(findings)}").write_bytes(data)
                print(f"  {path}: {description}: {str(error)[:80]!a}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES,) * 2)
    os.dup2(os.open(output_directory / f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
    options = [f"-artifact_prefix={output_directory}/", f"-max_len={MAX_INPUT_BYTES}"]
    options += ["-cross_over=0", "-mutate_depth=1", "-rss_limit_mb=0", "-timeout=120"]
    arguments = [sys.argv[0], str(corpus_directory), *options]
    atheris.Setup(arguments, parse_input, custom_mutator=mutate_input)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=30, help="CPU seconds for each target")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.targets) - TARGETS.keys():
        parser.error(f"unknown targets: {', '.join(sorted(unknown_names))}")
    output_directory = Path(tempfile.mkdtemp(prefix="foveate-fuzz-"))
    failed_names = []
    for name in arguments.targets or TARGETS:
        if not (process_id := os.fork()):
            fuzz_target(name, arguments.seconds, output_directory)
        if os.waitpid(process_id, 0)[1]:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}. Inputs and logs are in {output_directory}.")


if __name__ == "__main__":
    main()
