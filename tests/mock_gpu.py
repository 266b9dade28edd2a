"""Sets up the card that the emulator pretends to be, and reads what has been asked of it."""

import ctypes

from support import ROOT

EMULATOR = ROOT / "build/native/libgradsmith_emulator.so"

_library = ctypes.CDLL(str(EMULATOR))
_library.gs_emulator_take_log.restype = ctypes.c_char_p


def configure(**settings):
    """ops_cuda/emulator/mock.h lists them."""
    for name, value in settings.items():
        assert _library.gs_emulator_set(name.encode(), ctypes.c_int64(value)), name


def pose_as_a_large_card(**settings):
    configure(multiprocessors=132, max_blocks=2**20, memory_bytes=80 * 10**9, **settings)


def reset():
    _library.gs_emulator_set(None, ctypes.c_int64(0))


def events_of(call):
    """For each kind of event, its amounts: blocks for a launch, and bytes for an allocation."""
    _library.gs_emulator_take_log()
    call()
    events = {"launch": [], "allocate": [], "wait": [], "blas": []}
    for line in _library.gs_emulator_take_log().decode().splitlines():
        kind, amount = line.split()
        events[kind].append(int(amount))
    return events
