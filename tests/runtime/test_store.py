import gc
import logging
import multiprocessing
import os
import resource
import signal
import time

import cudnn
import pytest

import cudnn_attn as ca
from cudnn_attn.engines.cudnn import cache
from cudnn_attn.runtime import store
from tests.support.cases import Case, Inputs, check, check_forward, packed, small
from tests.support.programs import python

ABOUT = {"problem": "a test", "direction": "forward", "kernel": "none", "site": "here"}
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def files():
    return sorted(ca.store_path().iterdir())


def test_round_trip_in_a_private_folder():
    assert store.load("key") is None and ca.stored_plans() == [] and not ca.store_path().exists()
    store.save("key", ABOUT, b"code\n\0")
    assert store.load("key") == (ABOUT, b"code\n\0") and store.load("other") is None
    modes = [path.stat().st_mode & 0o777 for path in (ca.store_path(), *files())]
    assert modes == ([0o700, 0o600] if os.geteuid() else [0o755, 0o644])
    assert "a test" in str(ca.stored_plans())
    (ca.store_path() / "notes.txt").touch()
    assert ca.clear_store() == 1 and [path.name for path in files()] == ["notes.txt"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"evil")),
        lambda path: path.write_bytes(b"\x80\x04 a pickle"),
        lambda path: path.chmod(0o666),
        lambda path: (
            path.rename(path.with_suffix(".moved")),
            path.symlink_to(f"{path.stem}.moved"),
        ),
        lambda path: (store.save("other", ABOUT, b"x"), max(set(files()) - {path}).replace(path)),
    ],
)
def test_a_damaged_or_foreign_entry_is_a_miss_and_can_be_replaced(damage):
    store.save("key", ABOUT, b"code")
    damage(files()[0])
    assert store.load("key") is None
    store.save("key", ABOUT, b"new")
    assert store.load("key").payload == b"new"


def test_a_folder_that_others_can_write_is_not_used():
    store.save("key", ABOUT, b"code")
    ca.store_path().chmod(0o777)
    with pytest.warns(ca.StoreWarning, match="others may write"):
        assert store.load("key") is None


def test_an_unusable_folder_only_warns(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(ca.StoreWarning, match="CUDNN_ATTN_CACHE_DIR") as warned:
        for _ in range(2):
            store.save("key", ABOUT, b"code")
    assert len(warned) == 1


def test_a_full_disk_only_warns_and_keeps_the_old_entry():
    store.save("key", ABOUT, b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(ca.StoreWarning):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            store.save("key", ABOUT, bytes(2000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.load("key").payload == b"old" and len(files()) == 1


def test_it_can_be_turned_off_and_defaults_to_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", "off")
    store.save("key", ABOUT, b"code")
    assert ca.store_path() is None and store.load("key") is None
    monkeypatch.delenv("CUDNN_ATTN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert ca.store_path() == tmp_path / "cudnn_attn" / "plans"


def test_the_least_recently_used_and_abandoned_drafts_go(monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_CACHE_MB", "1")
    for key in "ab":
        store.save(key, ABOUT, bytes(400_000))
    (ca.store_path() / "killed.draft").touch()
    for path in files():
        os.utime(path, (0, 0))
    store.load("a")
    store.save("c", ABOUT, bytes(400_000))
    assert [key for key in "abc" if store.load(key)] == ["a", "c"] and len(files()) == 2


def write_for_a_while(fill):
    for _ in range(2000):
        store.save("key", ABOUT, bytes([fill]) * 200_000)


def test_readers_see_whole_entries_while_writers_race_and_are_killed():
    store.save("key", ABOUT, bytes(200_000))
    writers = [FORK.Process(target=write_for_a_while, args=(fill,)) for fill in (1, 2, 3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        for _ in range(20):
            time.sleep(0.002)
            payload = store.load("key").payload
            assert payload == payload[:1] * 200_000
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    assert len(store.load("key").payload) == 200_000


def loads_after_forgetting(step, caplog):
    ca.clear_cache(all_threads=True)
    gc.collect()
    caplog.clear()
    with caplog.at_level(logging.INFO, "cudnn_attn"):
        step()
    return sum(message.startswith("loaded") for message in caplog.messages)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [Case(s_q=99, bias="hq", scale=0.11), packed([70, 131], mask={"window": (9, 0)})]
)
def test_stored_plans_are_loaded_and_damaged_ones_rebuilt(case, caplog):
    def step():
        check(case, "cuda")

    assert loads_after_forgetting(step, caplog) == 0
    assert loads_after_forgetting(step, caplog) == 2
    for path in files():
        path.write_bytes(path.read_bytes()[:1000])
    assert loads_after_forgetting(step, caplog) == 0
    for path in files():  # a sound entry whose payload cuDNN refuses
        if found := store._read(directory := os.open(path.parent, os.O_RDONLY), path.name):
            store.save(found[0], found[1].about, b"not a plan")
        os.close(directory)
    assert loads_after_forgetting(step, caplog) == 0
    assert loads_after_forgetting(step, caplog) == 2


@pytest.mark.gpu
def test_a_stored_decode_plan_takes_any_length(caplog, flexible_only):
    def step():
        for length in (3, 900):
            q, k, v = small("cuda", s=1, s_kv=length, d=32)
            check_forward(ca.attention(q, k, v), q, k, v)

    assert [loads_after_forgetting(step, caplog) for _ in range(2)] == [0, 1]


@pytest.mark.gpu
def test_a_stored_dropout_plan_draws_the_same_mask(caplog):
    inputs, outs = Inputs(Case(s_q=99, dropout_p=0.15), "cuda"), []
    graphs = 4 if cudnn.backend_version() >= 92500 else 2  # each pass also has a smaller one there

    def step():
        outs.append(inputs.run()["out"].detach())

    assert [loads_after_forgetting(step, caplog) for _ in range(2)] == [0, graphs]
    assert outs[0].equal(outs[1])


@pytest.mark.gpu
def test_the_frontends_own_kernels_are_stored_too(caplog, monkeypatch):
    monkeypatch.setattr(cache, "PLAN_PREFIX", "sdpa")
    q, k, v = small("cuda", s=384, d=128)

    def step():
        check_forward(ca.attention(q, k, v, causal=True), q, k, v, causal=True)

    assert [loads_after_forgetting(step, caplog) for _ in range(2)] == [0, 1]
    assert ca.cached_plans()[0].kernel.startswith("sdpa")


def test_what_root_stored_is_read_by_any_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    real = os.fstat

    def as_roots(descriptor):
        status = real(descriptor)
        return os.stat_result((*status[:4], 0, *status[5:]))

    monkeypatch.setattr(os, "fstat", as_roots)
    store.save("key", {}, b"code")
    assert all(x.stat().st_mode & 0o004 for x in (ca.store_path(), *ca.store_path().iterdir()))
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    assert store.load("key").payload == b"code"


@pytest.mark.filterwarnings("error")
def test_clearing_beside_a_writer(monkeypatch):
    def clear_first(*arguments, real=os.replace, **options):
        store.clear()
        real(*arguments, **options)

    monkeypatch.setattr(os, "replace", clear_first)
    store.save("key", {}, b"code")
    assert store.load("key").payload == b"code"


@pytest.mark.exhaustive
def test_the_interval_kernels_folder_outlives_a_child_but_not_its_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """
import os, sys
from cudnn_attn.engines.flex.frontend import _own_folder
first = _own_folder()
if not os.fork():
    sys.exit()
os.wait()
_own_folder()
print(first.exists(), flush=True)
if sys.argv[1] == "killed":
    os._exit(0)
"""
    assert python("-c", script, "killed") == "True\n"
    assert len(list(tmp_path.glob("cudnn_attn-*"))) == 2
    assert python("-c", script, "ends") == "True\n"
    assert not list(tmp_path.glob("cudnn_attn-*"))
