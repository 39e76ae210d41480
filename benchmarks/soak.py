"""Many clients with mixed, cancelled and malformed requests, against a tiny model. It fails if anything is lost."""

import argparse
import asyncio
import gc
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import grpc
import psutil

import moemesh
from moemesh.serve.proto import moemesh_pb2 as proto

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
MALFORMED = [b"{", b"[]", b'{"prompt": 1.5}', b'{"prompt": "a", "n": 999}', b'{"prompt": "a", "regex": "("}']
SETTLED_AFTER = 4000  # requests; in a shorter run, threads and their heaps are still being made
MEMORY_GROWTH = 0.03  # the most, over the second half


class Clients:
    """Each kind of request asserts that it got exactly one answer."""

    def __init__(self, server: moemesh.Server, session: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self.url = f"{server.url}/v1"
        self.session = session
        self.random = random.Random(0)
        method = "/moemesh.v1.Moemesh/GenerateStream"
        self.stream = channel.unary_stream(method, proto.GenerateRequest.SerializeToString, proto.Delta.FromString)
        self.kinds = [self.whole, self.streamed, self.constrained, self.embedding, self.over_grpc] * 3
        self.kinds += [self.malformed, self.abandoned, self.cancelled]

    def prompt(self) -> str:
        return "A shared start. " * self.random.randrange(4) + str(self.random.random())

    async def post(self, route: str, **body: object) -> dict:
        async with self.session.post(f"{self.url}/{route}", json=body) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def whole(self) -> None:
        n = self.random.randint(1, 3)
        length = self.random.randint(1, 20)
        answer = await self.post(
            "completions", prompt=self.prompt(), n=n, max_tokens=length, ignore_eos=True, logprobs=1
        )
        assert [len(choice["logprobs"]["tokens"]) for choice in answer["choices"]] == [length] * n

    async def streamed(self) -> None:
        body = {"messages": [{"role": "user", "content": self.prompt()}], "max_tokens": 9, "temperature": 1}
        async with self.session.post(f"{self.url}/chat/completions", json=body | {"stream": True}) as response:
            *events, last = [line.removeprefix("data: ") for line in (await response.text()).split("\n\n") if line]
        assert last == "[DONE]" and sum(bool(json.loads(e)["choices"][0]["finish_reason"]) for e in events) == 1

    async def constrained(self) -> None:
        answer = await self.post("completions", prompt=self.prompt(), json_schema=SCHEMA, temperature=9)
        assert json.loads(answer["choices"][0]["text"])["n"] in (1, 2)

    async def embedding(self) -> None:
        assert len((await self.post("embeddings", input=[self.prompt(), self.prompt()]))["data"]) == 2

    async def over_grpc(self) -> None:
        call = self.stream(proto.GenerateRequest(prompts=[{"text": self.prompt()}], options={"max_tokens": 12}))
        *deltas, last = [delta async for delta in call]
        assert len(last.completion.token_ids) == len(deltas) + 1 and not any(d.HasField("completion") for d in deltas)

    async def malformed(self) -> None:
        async with self.session.post(f"{self.url}/completions", data=self.random.choice(MALFORMED)) as response:
            assert response.status in (400, 413) and "error" in await response.json()

    async def abandoned(self) -> None:
        request = asyncio.create_task(self.whole())
        await asyncio.sleep(self.random.random())
        if request.done():
            await request
        else:
            request.cancel()

    async def cancelled(self) -> None:
        call = self.stream(proto.GenerateRequest(prompts=[{"text": self.prompt()}], options={"ignore_eos": True}))
        assert (await call.read()).token_ids
        call.cancel()


async def soak(server: moemesh.Server, clients: int, requests: int) -> tuple[Counter, list[int]]:
    """How many requests of each kind were made, and the process's memory after each tenth of them."""
    tickets = iter(range(1, requests + 1))
    made = Counter()
    memory = []
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with session, grpc.aio.insecure_channel(server.grpc_address) as channel:
        mix = Clients(server, session, channel)

        async def client() -> None:
            for ticket in tickets:
                kind = mix.random.choice(mix.kinds)
                await kind()
                made[kind.__name__] += 1
                if ticket % max(requests // 10, 1) == 0:
                    gc.collect()
                    memory.append(psutil.Process().memory_info().rss)

        await asyncio.gather(*(client() for _ in range(clients)))
    return made, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        for part in ("models/granitemoe", "tokenizers/byte_level"):
            shutil.copytree(FIXTURES / part, folder, dirs_exist_ok=True)
        engine = moemesh.load(
            folder, devices=1, cache_tokens=2048, max_batch_tokens=64 if arguments.clients > 64 else 4
        )
    engine.warm_up()
    warm = engine.stats()
    start = time.perf_counter()
    with moemesh.Server(engine, port=0, grpc_port=0) as server:
        made, memory = asyncio.run(soak(server, arguments.clients, arguments.requests))
    stats = engine.stats()
    print(f"{made.total()} requests in {time.perf_counter() - start:.0f} s: {dict(made)}")
    print(f"{stats.preemptions} preemptions; {stats.cached_tokens} of {stats.prompt_tokens} prompt tokens were cached")
    print("memory after each tenth, MiB:", *(size >> 20 for size in memory))
    assert made.total() == arguments.requests
    assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages), stats
    assert stats.compilations == warm.compilations
    print("Every request was answered once, every page returned, and nothing compiled.")
    if arguments.requests >= SETTLED_AFTER:
        assert memory[-1] <= (1 + MEMORY_GROWTH) * memory[len(memory) // 2]
        print("Memory was flat.")


if __name__ == "__main__":
    main()
