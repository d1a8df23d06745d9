"""Runs the real source of the portable kernels on a CPU.

g++ compiles it, with a call into ptx.h in place of each `asm` statement. threads.cpp runs the grid.
"""

import contextlib
import ctypes
import functools
import hashlib
import re
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from cudnn_attn.runtime import jit
from tests.support.stubs import stubbed_launches

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O1 -shared -fPIC -w -fwrapv -fno-strict-aliasing -fno-gnu-unique"
FLAGS += " -U_FORTIFY_SOURCE -fcf-protection=none"  # these forbid a jump to another stack
KEYWORDS = (
    *("__device__=", "__global__=", "__grid_constant__=", "__launch_bounds__(...)="),
    *("__forceinline__=inline", "__shared__=static", "__align__(n)=", "__restrict__="),
    *(f"__{name}={name}" for name in ("expf", "logf", "log2f")),
)
STRING = r'"(?:[^"\\]|\\.)*"'
OPERAND = r'"[=+]?\w"(\([^"]*\))'


def without_asm(code):
    def call(found):
        text = "".join(x[1:-1] for x in re.findall(STRING, found[1])).replace("\\n", " ")
        names = re.findall(r"(?:^|[;{])\s*(?:@\w+ )?(?!setp)([a-z][\w.:]+)", text)
        operands = ", ".join(re.findall(OPERAND, found[2]))
        return f"ptx::{re.sub(r'[.:]+', '_', '_'.join(names))}({operands});"

    code = re.sub(r"extern static +char bytes\[\];", "char *bytes = emulator::smem();", code)
    return re.sub(rf"\basm(?: volatile)?\(((?:\s*{STRING})+)([^;]*)\);", call, code)


def gxx(*arguments, code=None):
    done = subprocess.run(["g++", *map(str, arguments)], input=code, text=True, capture_output=True)
    assert not done.returncode, done.stderr[:5000]
    return done.stdout


def library(code, folder, mode=ctypes.DEFAULT_MODE):
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    path = folder / f"{hashlib.sha256(repr((code, headers)).encode()).hexdigest()}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            gxx(*FLAGS.split(), f"-I{HERE}", "-xc++", "-", "-o", path, code=code)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def launcher(folder):
    launch = library((HERE / "threads.cpp").read_text(), folder, ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def entry_point(source, entry, macros, sm, folder):
    defined = (f"-D{macro}" for macro in (*KEYWORDS, *macros, f"__CUDA_ARCH__={sm}0"))
    code = f"""#include "ptx.h"
        {without_asm(gxx("-E", "-P", "-std=c++17", "-xc++", *defined, source))}
        template <class P> void call(void kernel(P), const void *given) {{
          P aligned;
          kernel(*static_cast<P *>(memcpy(&aligned, given, sizeof(P))));
        }}
        extern "C" void start(const void *params) {{ call({entry}, params); }}"""
    return library(code, folder).start


@contextlib.contextmanager
def emulated(folder, target="a100"):
    """Inside, a CPU is the target for the `sm80` engine. Yields the names of what it has run.

    `folder` keeps the compiled kernels.
    """
    launch, sm = launcher(folder), {"a100": 80, "rtx4090": 89}[target]

    def launch_kernel(config, kernel, params, extra):
        start = entry_point(kernel.source, kernel.entry, kernel.macros, sm, folder)
        failure = launch(config, start, params._obj)
        assert not failure, f"{kernel.entry}: {failure.decode()}"
        launched.append(kernel.entry)
        return 0

    with stubbed_launches(target) as launched, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_ATTN_ENGINES", "sm80")
        patch.setattr(jit, "launch_kernel", lambda: launch_kernel)
        yield launched
