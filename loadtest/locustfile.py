"""A Locust user for an existing placement: see docs/how-to/load-testing.md."""

import os
import random

import gevent
from locust import FastHttpUser, constant_throughput, task

PLACEMENT = os.environ["PLACEMENT"]  # no default, because it learns from the synthetic clicks
SERVING_KEY = os.environ.get("ADBANDIT_SERVING_KEY")


class Visitor(FastHttpUser):
    wait_time = constant_throughput(10)
    default_headers = {"Authorization": f"Bearer {SERVING_KEY}"} if SERVING_KEY else {}

    @task
    def view_page(self) -> None:
        response = self.client.post("/choose", json={"placement": PLACEMENT})
        if response.status_code != 200:
            return
        decision = response.json()
        ctr = random.Random(decision["ad_id"]).uniform(0.01, 0.1)  # seeded by the ad id
        if decision["ad_id"] and random.random() < ctr:
            click = {"decision_id": decision["decision_id"]}
            gevent.spawn_later(random.expovariate(1), self.client.post, "/feedback", json=click)
