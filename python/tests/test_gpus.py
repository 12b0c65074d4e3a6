"""What the hook does only on GPUs, against stand-ins for CUDA and for NCCL's records."""

import _thread
import json
import sys
import threading
from types import SimpleNamespace

import pytest
from paceline._hook import page, stacks
from paceline._hook.collectives import Collectives
from paceline._hook.gpu_clock import GpuClock
from paceline._hook.protocol import Slot


class Cuda:
    """Its stream has reached `now`, in milliseconds, and the host has seen it reach `seen`."""

    def __init__(self):
        self.now, self.seen, self.is_capturing, self.calls = 0, float("inf"), False, 0

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_stream(self, _):
        return self

    def Event(self, enable_timing):
        self.calls += 1
        event = SimpleNamespace(record=lambda stream: setattr(event, "at", stream.now))
        event.query = lambda: event.at <= self.seen
        event.elapsed_time = lambda stop: stop.at - event.at
        return event


def train(cuda, steps):
    """Each step works for 30 ms, waits for 100 ms, and works for 5 ms."""
    errors, numbers = [], page.private()
    clock = GpuClock(cuda, 0, errors.append)
    for made in range(1, steps + 1):
        for time, then in (30, clock.pause), (100, clock.resume), (5, lambda: None):
            cuda.now += time
            then()
        clock.stepped(numbers, made, 0.135)
    assert not errors
    return [it for it in numbers[Slot.GPU_TIMINGS : Slot.TIMINGS] if it]


def test_the_gpus_time_leaves_out_its_waits_and_most_steps():
    cuda = Cuda()
    assert (train(cuda, 65), cuda.calls) == ([0.035] * 8, 4 * 8)


def test_events_that_have_not_ended_are_not_waited_for():
    cuda = Cuda()
    cuda.seen = 20 * 135
    assert train(cuda, 65) == [0.035] * 2


def test_nothing_is_recorded_during_a_capture():
    cuda = Cuda()
    cuda.is_capturing = True
    assert (train(cuda, 65), cuda.calls) == ([], 0)


def entry(number, name, is_over):
    return {
        "process_group": ["0", ""],
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "is_p2p": " " in name,
        "retired": is_over,
        "state": "scheduled",
        "input_sizes": [[8]],
        "input_dtypes": ["Float"],
    }


@pytest.fixture
def describe(monkeypatch):
    def of(entries, recorder):
        def dump(name, with_entries):
            own = entries if name == recorder else []
            return json.dumps({"entries": own} if with_entries else {"n": len(own)}).encode()

        native = SimpleNamespace(
            FlightRecorderHook=None,
            _dump_nccl_trace_json=lambda whole, _: dump("nccl", whole),
            _dump_fr_trace_json=lambda whole, _, backend="gloo": dump(backend, whole),
        )
        group = type("Group", (), {"_get_sequence_number_for_group": lambda _: 2})()
        world = SimpleNamespace(
            pg_names={group: "0"},
            pg_group_ranks={group: [0, 1]},
            pg_backend_config={group: "cuda:nccl"},
        )
        torch = SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=native))
        monkeypatch.setitem(sys.modules, "torch", torch)
        c10d = SimpleNamespace(_world=world)
        monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
        (found,) = Collectives().describe(has_failed=False)
        return found["is_recorded"], [it["number"] for it in found["open"]], found["is_exchanging"]

    return of


@pytest.mark.parametrize("recorder", ["nccl", "nccl2", "nccl-lazy"])
def test_the_records_of_the_old_and_the_new_nccl_are_read(describe, recorder):
    entries = [entry(1, "all_reduce", True), entry(2, "all_reduce", False)]
    assert describe(entries, recorder) == (True, [2], False)


def test_a_recorder_that_has_nothing_leaves_it_to_the_counter(describe):
    assert describe([], "nccl") == (False, [], False)


@pytest.mark.parametrize("has_ended", [True, False])
def test_the_parts_of_a_coalesced_operation_end_with_it(describe, has_ended):
    parts = [entry(2, "all_gather", False), entry(2, "recv 0<-1", False)]
    entries = [entry(1, "coalesced", True), *parts, entry(2, "coalesced", has_ended)]
    assert describe(entries, "nccl") == (True, [] if has_ended else [2], not has_ended)


def test_a_receive_is_open_though_a_later_collective_has_ended(describe):
    entries = [entry(1, "recv 0<-1", False), entry(2, "all_reduce", True)]
    assert describe(entries, "nccl2") == (True, [], True)


def test_a_backward_pass_is_followed_into_autograds_thread():
    is_there, may_end, found = threading.Event(), _thread.allocate_lock(), []
    may_end.acquire()

    def backward():
        is_there.set()
        may_end.acquire()

    def look():
        is_there.wait()
        while not found or "in backward" not in found[-1][0]:
            found.append(stacks.of_training(trainer))
            if len(found) > 10_000:
                break
        has_looked.release()

    trainer, has_looked = threading.get_ident(), _thread.allocate_lock()
    has_looked.acquire()
    _thread.start_new_thread(backward, ())
    threading.Thread(target=look).start()
    exec(compile("has_looked.acquire()", "/lib/python3/torch/autograd/graph.py", "exec"))
    may_end.release()
    assert "in backward" in found[-1][0] and "/autograd/graph.py" in found[-1][1]
