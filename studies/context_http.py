"""Measures the regret of `auto` on a population over HTTP, with two workers on loopback.

python -m studies.context_http POPULATION_FILE [ROUNDS]
"""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from adbandit.offline.simulate.population import Population
from tests.support.servers import RedisServer
from tests.support.worker_pool import WorkerPool

type Post = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]


def measure_regret(pool: WorkerPool, population: Population, round_count: int) -> float:
    rng, ctr = np.random.default_rng(1), population.ctr
    visitor_types = rng.choice(len(ctr), round_count, p=population.shares)
    ad_ids = [str(column) for column in range(ctr.shape[1])]
    placement = pool.create_placement(ad_ids, features=population.features)

    async def simulate_visitor(post: Post, index: int) -> float:
        visitor_type = visitor_types[index]
        context = {name: list(values) for name, values in population.contexts[visitor_type].items()}
        decision = await post("/choose", {"placement": placement, "context": context})
        rate = ctr[visitor_type, int(decision["ad_id"])]
        if rng.random() < rate:
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return ctr[visitor_type].max() - rate

    return sum(pool.run_concurrent_requests(simulate_visitor, round_count))


def main(path: str, round_count: str = "300000") -> None:
    population = Population.from_file(path)
    with RedisServer() as redis, WorkerPool(redis.url, size=2) as pool:
        print(f"regret: {measure_regret(pool, population, int(round_count)):,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
