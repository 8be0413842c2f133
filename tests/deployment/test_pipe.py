"""Packets, the Unix socket and the request queue."""

import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.federation import write_policy

from hushtune.deployment import wire
from hushtune.deployment.coordinator import Coordinator
from hushtune.deployment.request_queue import RequestQueue, Stopped
from hushtune.deployment.site_service import SiteService
from hushtune.errors import OptionError
from hushtune.options.deployment import SitePolicy

LONG = 60


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "socket"


@pytest.fixture
def board():
    """A linked request queue, and a thread for the server's side of it."""
    request_queue = RequestQueue()
    request_queue.begin(["a", "b"])
    request_queue.link("first", ["a", "b"])
    with ThreadPoolExecutor(1) as pool:
        request_queue.later = lambda *arguments: pool.submit(request_queue.exchange, *arguments)
        yield request_queue
        request_queue.stop()


def echo(board, site, job="first"):
    ticket, packet = board.collect(job, site, LONG)
    board.deliver(site, ticket, packet)


@given(st.dictionaries(st.text().filter(lambda key: key != "format"), st.integers() | st.text()), st.binary())
def test_packet_round_trip(head, body):
    assert wire.unpack(wire.pack(head, body)) == (head, body)


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"{}", b'"format"', b'{"format":1,"x":NaN}', b'{"format":1,"x":1e999}', b"[" * 100_000, b"\xff"],
)
def test_bad_heads(text):
    for packet in (len(text).to_bytes(4) + text, b"\xff\xff\xff\xff" + text, text[:3]):
        with pytest.raises(wire.BadPacket):
            wire.unpack(packet)


def test_site_refuses_an_oversized_message_unread(world, tmp_path, path):
    service, read = SiteService(SitePolicy.read(write_policy(world, tmp_path, "north", max_message_mb=2))), []
    with wire.listening(path, lambda packet: read.append(len(packet)) or b"ok", service.limit, service.oversized):
        assert wire.unpack(wire.call(path, bytes(2_000_001)))[0] == {"refusal": "oversized"}
        assert wire.call(path, bytes(2_000_000)) == b"ok"
        assert path.stat().st_mode & 0o777 == 0o660
    assert read == [2_000_000] and not path.exists()


def test_server_refuses_an_oversized_reply(tmp_path):
    coordinator = Coordinator(tmp_path, max_message_mb=0.001)
    coordinator.request_queue.link("job", ["a"])
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(coordinator.request_queue.exchange, {"a": b"?"}, LONG)
        ticket, _ = coordinator.request_queue.collect("job", "a", LONG)
        coordinator.answer(wire.pack({"verb": "deliver", "job": "job", "site": "a", "ticket": ticket}, bytes(1001)))
        assert wire.unpack(replies.result()["a"])[0] == {"refusal": "oversized"}


def test_socket_replaces_only_a_dead_one(path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with wire.listening(path, bytes, 10, bytes):
        with pytest.raises(OptionError, match="in use"), wire.listening(path, bytes, 10, bytes):
            pass
        assert wire.call(path, b"still") == b"still"
    path.write_text("mine")
    with pytest.raises(OptionError, match="in use"), wire.listening(path, bytes, 10, bytes):
        pass
    assert path.read_text() == "mine"


def test_caller_can_give_up(path):
    with wire.listening(path, lambda packet: time.sleep(5) or b"", 10, bytes), pytest.raises(ConnectionAbortedError):
        wire.call(path, b"x", lambda: True)


def test_new_link_gets_the_instructions_again(board):
    replies = board.later({"a": b"A", "b": b"B"}, LONG)
    echo(board, "a")
    assert board.collect("first", "b", LONG)[1] == b"B"
    assert not board.wants_link()
    board.connected("b")
    assert board.wants_link()
    assert board.link("second", ["a", "b"]) and not board.link("first", ["a", "b"]) and not board.wants_link()
    assert board.collect("first", "b", 0) is None and board.collect("second", "a", 0) is None
    echo(board, "b", "second")
    assert replies.result() == {"a": b"A", "b": b"B"}


def test_site_that_came_and_went_costs_two_links_at_most(board):
    board.connected("stranger")
    assert not board.wants_link()
    board.connected("b")
    assert board.link("second", ["a"]) and board.wants_link()
    assert board.link("third", ["a"]) and not board.wants_link()


def test_absent_site_is_not_waited_for_until_it_is_heard(board):
    late = board.later({"b": b"old"}, 1.0, 0)
    ticket, _ = board.collect("first", "b", LONG)
    assert late.result() == {}
    replies = board.later({"a": b"A", "b": b"B"}, 10 * LONG, 1)
    echo(board, "a")
    assert replies.result(LONG) == {"a": b"A"}

    replies = board.later({"a": b"A", "b": b"new"}, LONG, 1)
    board.deliver("b", ticket, b"a reply to the old instruction")
    echo(board, "a")
    echo(board, "b")
    assert replies.result() == {"a": b"A", "b": b"new"}


def test_instruction_goes_out_again_while_the_data_process_is_down(board, monkeypatch):
    monkeypatch.setattr("hushtune.deployment.request_queue._RETRY_SECONDS", 0)
    replies = board.later({"a": b"A"}, LONG)
    board.deliver("a", board.collect("first", "a", LONG)[0], b"")
    echo(board, "a")
    assert replies.result() == {"a": b"A"}


def test_stop_ends_a_wait(board):
    replies = board.later({"a": b"A"}, LONG)
    board.stop()
    with pytest.raises(Stopped):
        replies.result()
