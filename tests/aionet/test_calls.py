"""`Server` and `Client`: results, failures, cancelling, safety, and the end of a block."""

import asyncio
import gc
import pickle
import threading

import anyio
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aionet
from tests.aionet.calling import Held, cancel, echo, outcomes, served, settle, start
from tests.aionet.pairs import LOOPBACK, events
from tests.aionet.test_embedding import RUNNERS
from tests.aionet.values import assert_same, messages
from tests.proxy import CuttingProxy
from tests.waiting import PATIENCE, until


async def echo_later(value):
    await asyncio.sleep(0)
    return value


@settings(max_examples=25)
@given(st.lists(messages, min_size=1, max_size=4))
def test_every_kind_of_handler_takes_and_returns_whatever_send_takes(values):
    async def main():
        handlers = {"later": echo_later, "batched": aionet.Batched(echo, max_wait=0)}
        async with served(handlers) as (_, client):
            return [await asyncio.gather(*start(client, n, values)) for n in ("echo", *handlers)]

    assert_same(asyncio.run(main()), [values] * 3)


async def test_a_plain_handler_runs_on_the_loop_and_the_value_defaults_to_none(tmp_path):
    handlers = {"where": lambda value: (value, threading.get_ident())}
    async with served(handlers, f"unix://{tmp_path}/s") as (_, client):
        assert await client.call("where") == (None, threading.get_ident())


async def test_answers_come_in_any_order_and_each_reaches_its_own_task():
    gates = [asyncio.Event() for _ in range(20)]

    async def wait_for_gate(number):
        await gates[number].wait()
        return -number

    async with served({"wait": wait_for_gate}) as (_, client):
        calls = start(client, "wait", range(20))
        for number in reversed(range(20)):
            gates[number].set()
            assert await calls[number] == -number
            assert not any(call.done() for call in calls[:number])


async def test_a_handler_may_call_its_own_server():
    async def factorial(number):
        return number * await client.call("factorial", number - 1) if number else 1

    async with served({"factorial": factorial}) as (_, client):
        assert await client.call("factorial", 5) == 120


@pytest.mark.parametrize("size", [4, 1_000_000])
@pytest.mark.parametrize("kind", ["plain", "coroutine", "batched"])
async def test_a_handler_may_reuse_its_result_while_the_answer_is_on_its_way(kind, size):
    result = np.zeros(size)

    def fill(number):
        result[:] = number
        return result

    async def fill_later(number):
        return fill(number)

    batched = aionet.Batched(lambda numbers: [fill(*numbers)], max_size=1)
    handler = {"plain": fill, "coroutine": fill_later, "batched": batched}[kind]
    async with served({"fill": handler}) as (_, client):
        results = await asyncio.gather(*start(client, "fill", range(5)))
    assert [set(np.unique(each)) for each in results] == [{number} for number in range(5)]


@pytest.mark.parametrize("size", [4, 2_000_000])
async def test_a_value_may_change_once_its_call_has_been_given_up(size):
    seen, value = [], np.ones(size)
    async with served({"sum": lambda array: seen.append(array.sum())}) as (_, client):
        [call] = start(client, "sum", [value])
        await asyncio.sleep(0)
        call.cancel()
        value[:] = 0
        await until(lambda: seen)
    assert seen == [size]


async def test_values_and_results_are_their_receivers_own():
    kept = []

    def keep(array):
        array += 1
        kept.append(array)
        return array

    value = np.zeros(100_000)
    async with served({"keep": keep}) as (_, client):
        first = await client.call("keep", value)
        first += 10
        await client.call("keep", value + 5)
    assert [array.mean() for array in (value, first, *kept)] == [0, 11, 1, 6]


# Failures


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("kind", ["plain", "coroutine", "batched", "batched coroutine"])
@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("no good"), "^ValueError: no good$"),
        (KeyError(), "^KeyError$"),
        (TimeoutError("of the handler"), "^TimeoutError: of the handler$"),
        (aionet.PeerLost("another peer"), "^PeerLost: another peer$"),
        (Unprintable(), "^Unprintable"),
        (OSError("\udc80"), "^OSError: .udc80$"),
    ],
    ids=lambda each: type(each).__name__ if isinstance(each, BaseException) else "",
)
async def test_a_handlers_exception_fails_that_call_alone(kind, error, text):
    def fail(_):
        raise error

    async def fail_later(_):
        await asyncio.sleep(0)
        raise error

    handler, held = fail_later if "coroutine" in kind else fail, Held()
    handlers = {"fail": aionet.Batched(handler) if "batched" in kind else handler, "held": held}
    async with served(handlers) as (_, client):
        [other] = start(client, "held", [1])
        with pytest.raises(aionet.RemoteError, match=text) as caught:
            await client.call("fail", timeout=PATIENCE)
        held.release()
        assert await other == 1
    assert caught.value.type_name == type(error).__name__


@pytest.mark.parametrize("kind", ["plain", "coroutine", "batched", "batched coroutine"])
async def test_a_handler_that_meets_a_cancelled_future_fails_its_call(kind):
    future = asyncio.get_running_loop().create_future()
    future.cancel()

    async def wait(_):
        await future

    handler = wait if "coroutine" in kind else lambda _: future.result()
    handlers = {"read": aionet.Batched(handler) if "batched" in kind else handler}
    async with served(handlers) as (_, client):
        with pytest.raises(aionet.RemoteError, match=r"^CancelledError$"):
            await client.call("read", timeout=PATIENCE)
        await settle(client)


async def test_the_traceback_goes_to_the_servers_log_and_not_to_the_caller(caplog):
    def divide(number):
        return 1 / number

    async with served({"divide": divide}) as (_, client):
        with pytest.raises(aionet.RemoteError) as caught:
            await client.call("divide", 0)
    assert str(caught.value) == "ZeroDivisionError: division by zero"
    assert pickle.loads(pickle.dumps(caught.value)).type_name == "ZeroDivisionError"
    [fields] = events(caplog, "a call failed")
    assert fields["handler"] == "divide"
    assert "1 / number" in fields["exception"]


async def test_an_unknown_name_is_a_remote_error_that_lists_the_known_ones():
    async with served({"act": echo}) as (_, client):
        with pytest.raises(aionet.RemoteError, match=r"no handler 'atc'.*'echo', 'act'"):
            await client.call("atc")
        await settle(client)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        (("echo", {"obs": object()}), {}, TypeError, r"cannot send value\['obs'\]: .*object"),
        (("echo", np.array([None])), {}, TypeError, "cannot send value: .*dtype object"),
        (("echo", bytes(2000)), {}, ValueError, "max_message_bytes is 1000"),
        ((echo, 1), {}, TypeError, "must be a string"),
        (("echo", 1), {"timeout": -1}, ValueError, "timeout must be 0 or more"),
        (("echo", 1), {"timeout": "1"}, TypeError, "timeout must be a number"),
    ],
)
async def test_a_bad_argument_fails_that_call_alone(arguments, options, error, text):
    held = Held()
    async with served({"held": held}, server={"max_message_bytes": 1000}) as (_, client):
        [other] = start(client, "held", [1])
        for _ in range(300):  # none of them keeps a place among the open calls
            with pytest.raises(error, match=text):
                await client.call(*arguments, **options)
        held.release()
        assert await other == 1


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"action": {1}}, r"TypeError: cannot send result\['action'\]: .*set.*The call ran"),
        (torch.zeros(2).to_sparse(), "TypeError: cannot send result: .*dense"),
        (bytes(2000), "ValueError: .*max_message_bytes is 1000.*The call ran"),
    ],
    ids=["set", "sparse", "large"],
)
async def test_a_result_that_cannot_be_sent_fails_that_call_alone(result, text):
    async with served({"get": lambda _: result}, client={"max_message_bytes": 1000}) as (_, client):
        with pytest.raises(aionet.RemoteError, match=text):
            await client.call("get")
        await settle(client)


async def test_an_error_too_long_to_send_is_cut_short():
    def fail(_):
        raise ValueError("x" * 5000)

    async with served({"fail": fail}, client={"max_message_bytes": 1000}) as (_, client):
        with pytest.raises(aionet.RemoteError, match=r"^ValueError: x+\.\.\.$"):
            await client.call("fail")


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: aionet.Server(LOOPBACK, [echo]), TypeError, "map names to functions"),
        (lambda: aionet.Server(LOOPBACK, {"a": 1}), TypeError, "'a' must be a function"),
        (lambda: aionet.Server(LOOPBACK, {1: echo}), TypeError, "must be a string"),
        (lambda: aionet.Server("nowhere", {}), ValueError, "tcp://host:port"),
        (lambda: aionet.Server(LOOPBACK, {}, queue_bytes=0), ValueError, "queue_bytes"),
        (lambda: aionet.Client(LOOPBACK), ValueError, "port 0"),
        (lambda: aionet.Client("tcp://127.0.0.1:1", peer_timeout=0), ValueError, "peer_timeout"),
        (lambda: aionet.BlockingClient("tcp://127.0.0.1:1", token=1), TypeError, "token"),
        (lambda: aionet.Batched(None), TypeError, "needs a function"),
        (lambda: aionet.Batched(echo, max_size=0), ValueError, "max_size"),
        (lambda: aionet.Batched(echo, max_wait=-1), ValueError, "max_wait"),
    ],
)
def test_bad_settings_are_refused_at_once(make, error, text):
    with pytest.raises(error, match=text):
        make()


# Cancelling


async def by_cancel(client):
    [call] = start(client, "held", ["mine"])
    await settle(client)
    await cancel(call)


async def by_timeout(client):
    with pytest.raises(TimeoutError, match=r"'held' at tcp.* 0\.05 s: it has not answered"):
        await client.call("held", "mine", timeout=0.05)


async def by_asyncio(client):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.call("held", "mine", timeout=PATIENCE), 0.05)


async def by_anyio(client):
    with anyio.move_on_after(0.05) as scope:
        await client.call("held", "mine")
    assert scope.cancelled_caught


@pytest.mark.parametrize("give_up", [by_cancel, by_timeout, by_asyncio, by_anyio])
async def test_giving_a_call_up_cancels_its_handler_and_no_other(give_up):
    held = Held()
    async with served({"held": held}) as (_, client):
        [other] = start(client, "held", ["other"])
        await give_up(client)
        await settle(client)
        # A handler that is cancelled before its first turn never starts.
        await until(lambda: held.cancelled == [each for each in held.started if each == "mine"])
        held.release()
        assert await other == "other"


async def test_a_call_that_is_cancelled_as_its_answer_comes_leaves_the_client_usable():
    async with served({"later": echo_later}) as (_, client):
        for number in range(600):
            [call] = start(client, "later", [number])
            for _ in range(number % 12):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert call.cancelled() or call.result() == number
        await settle(client)


async def test_the_late_result_of_a_handler_that_will_not_be_cancelled_reaches_nobody():
    held = Held()

    async def stubborn(value):
        try:
            return await held(value)
        except asyncio.CancelledError:
            return "late"

    async with served({"stubborn": stubborn}) as (_, client):
        [call] = start(client, "stubborn", [1])
        await held.has_started()
        await cancel(call)
        await until(lambda: held.cancelled)
        held.release()
        assert await client.call("stubborn", 2) == 2


# Safety


async def test_a_token_and_tls_protect_calls(tls):
    server, client = {"token": "sesame", "ssl": tls.server}, {"token": "sesame", "ssl": tls.client}
    async with served(server=server, client=client) as (serving, calling):
        for change, text in [
            ({"token": "wrong"}, "token is wrong"),
            ({"token": None}, "token is missing"),
            ({"ssl": None}, "pass ssl= on both sides"),
        ]:
            with pytest.raises(aionet.Refused, match=text):
                await aionet.Client(serving.address, **client | change).__aenter__()
        assert_same(await calling.call("echo", np.arange(500_000)), np.arange(500_000))


async def test_a_client_and_a_sender_are_told_what_they_need():
    async with served() as (server, _), aionet.Receiver(LOOPBACK, senders=1) as receiver:
        with pytest.raises(aionet.Refused, match="a Client a Server"):
            await aionet.Client(receiver.address).__aenter__()
        with pytest.raises(aionet.Refused, match="a Sender needs a Receiver"):
            await aionet.Sender(server.address).__aenter__()


async def test_a_client_waits_for_its_server_for_connect_timeout(tmp_path):
    address = f"unix://{tmp_path}/s"
    with pytest.raises(TimeoutError, match="nothing listens there"):
        await aionet.Client(address, connect_timeout=0.05).__aenter__()

    async def call():
        async with aionet.Client(address) as client:
            return await client.call("echo", 1)

    early = asyncio.create_task(call())
    await asyncio.sleep(0)
    async with aionet.Server(address, {"echo": echo}):
        assert await early == 1


# The end of a block


async def test_leaving_a_client_cancels_its_handlers_and_ends_its_calls():
    held = Held()
    async with served({"held": held}) as (server, staying):
        async with aionet.Client(server.address) as client:
            calls = start(client, "held", range(300))
            await held.has_started(256)
        for error in await outcomes(calls):
            assert isinstance(error, aionet.Error)
            assert "not open" in str(error)
        await until(lambda: len(held.cancelled) == len(held.started))
        await settle(staying)


async def test_leaving_a_server_ends_its_handlers_first_and_its_callers_lose_it():
    held, batch, tasks = Held(), Held(), asyncio.all_tasks()
    server = aionet.Server(LOOPBACK, {"held": held, "batch": aionet.Batched(batch, max_size=1)})
    await server.__aenter__()
    async with aionet.Client(server.address) as client:
        calls = start(client, "batch", "ab") + start(client, "held", range(300))
        await held.has_started(254)
        await server.__aexit__(None, None, None)
        assert (len(held.cancelled), batch.started, batch.cancelled) == (254, [["a"]], [["a"]])
        assert {type(error) for error in await outcomes(calls)} == {aionet.PeerLost}
        with pytest.raises(aionet.PeerLost, match="it has closed"):
            await client.call("held")
    assert asyncio.all_tasks() == tasks


async def test_both_ends_are_for_one_block():
    async with served() as (server, client):
        pass
    for late in (client.call("echo"), client.__aenter__(), server.__aenter__()):
        with pytest.raises(RuntimeError, match=r"not open|entered once"):
            await late


async def test_a_cancelled_program_leaves_nothing_behind():
    held = Held()

    async def program():
        async with served({"held": held}) as (_, client):
            await client.call("held")

    before = asyncio.all_tasks(), psutil.Process().num_fds()
    task = asyncio.create_task(program())
    await held.has_started()
    await cancel(task)
    assert held.cancelled == [None]
    assert (asyncio.all_tasks(), psutil.Process().num_fds()) == before


async def test_an_open_server_keeps_nothing_of_calls_and_clients_that_are_over():
    def census():
        gc.collect()
        ours = sum(str(type(each).__module__).startswith("aionet") for each in gc.get_objects())
        return len(asyncio.all_tasks()), psutil.Process().num_fds(), ours

    async def visit():
        async with aionet.Client(server.address) as client:
            await outcomes(start(client, "batch", range(5)) + start(client, "unknown", [1]))
            abandoned = start(client, "held", [1]) + start(client, "waits", [1])
            await settle(client)
        await outcomes(abandoned)

    handlers = {"batch": aionet.Batched(echo), "waits": aionet.Batched(echo, max_wait=1e6)}
    async with served(handlers | {"held": Held()}) as (server, staying):
        await settle(staying)
        before = census()
        for _ in range(20):
            await visit()
        await until(lambda: census() <= before)


@pytest.mark.parametrize("run", RUNNERS.values(), ids=list(RUNNERS))
def test_calls_run_and_reconnect_on_every_loop(run):
    async def main():
        async with (
            served({"later": echo_later, "batch": aionet.Batched(echo)}) as (server, _),
            CuttingProxy(server.address, cuts=5, max_bytes=(3000, 3000)) as proxy,
            aionet.Client(proxy.address) as client,
        ):
            for name in ("echo", "later", "batch"):
                assert await asyncio.gather(*start(client, name, range(300))) == list(range(300))
            assert proxy.is_done

    run(main)
