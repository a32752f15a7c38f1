import asyncio

import pytest
from tinygrad import Tensor

import autotune
from tests.support import matmul


def test_the_public_surface():
    assert sorted(autotune.__all__) == ["AutotuneError", "Producer", "disable", "enable", "stats"]
    assert all(callable(getattr(autotune, name)) for name in autotune.__all__)


def test_tensors_are_submitted_followed_and_tuned(server, cli):
    async def main():
        async with autotune.Producer(server.url) as producer:
            ticket = await producer.submit([matmul(64, 256, 256)], budget="0.2s")
            assert (await ticket.report()).state == "waiting"
            cli.start("worker", "--device", "CPU", "--burst")
            kinds = [event.kind async for event in ticket.events()]
            return kinds, await (await producer.follow(ticket.id)).wait()

    kinds, report = asyncio.run(main())
    assert (kinds[:2], kinds[-1]) == (["submitted", "joined"], "finished")
    assert (report.state, report.targets[0].kernels[0].shape) == ("done", "64x256 / 256")
    assert report.trials > 0


def test_the_loop_runs_on_while_redis_stalls(server):
    async def main():
        async with autotune.Producer(server.url) as producer:
            server.client.client_pause(600_000, all=False)  # of writes
            submitting = asyncio.create_task(producer.submit(matmul()))
            while not server.client.info()["blocked_clients"]:
                assert not submitting.done()  # a blocking submit would have timed out before this turn came
                await asyncio.sleep(0.01)
            server.client.client_unpause()
            return (await (await submitting).report()).state

    assert asyncio.run(main()) == "waiting"


def test_cancelling_ends_a_wait(server):
    async def main():
        async with autotune.Producer() as producer:
            ticket = await producer.submit(matmul(), device="AMD")
            waiting = asyncio.create_task(ticket.wait())
            return await ticket.cancel(), await ticket.cancel(), (await waiting).state

    assert asyncio.run(main()) == (True, False, "cancelled")


def test_twenty_producers_of_one_model_share_one_search(server, warm_cli):
    async def submit():
        async with autotune.Producer() as producer:
            return await producer.submit(matmul(64, 256, 256), budget=0.5, strategy="random")

    async def main():
        return await asyncio.gather(*(submit() for _ in range(20)))

    ids = [ticket.id for ticket in asyncio.run(main())]
    warm_cli("worker", "--burst")
    reports = warm_cli.json("status")
    assert {report["id"] for report in reports if report["state"] == "done"} == set(ids)
    assert {report["trials"] for report in reports} == {reports[0]["targets"][0]["kernels"][0]["trials"]}


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        (lambda: [], {}, "need no kernel"),
        (lambda: Tensor([1.0]).realize(), {}, "need no kernel"),
        (lambda: [3], {}, "takes tinygrad tensors, not int"),
        (matmul, {"strategy": "luck"}, "unknown strategy"),
        (matmul, {"beam_width": 0}, "beam_width"),
        (matmul, {"device": "TPU"}, "unknown device"),
    ],
)
def test_bad_input_raises_our_error(server, tensors, options, cause):
    async def main():
        async with autotune.Producer() as producer:
            await producer.submit(tensors(), **options)

    with pytest.raises(autotune.AutotuneError, match=cause):
        asyncio.run(main())
