"""Any sequence of operations, on any workers, matches an in-memory reference model."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.proxy import LossyProxy
from tests.support.worker_pool import WorkerPool

ad_ids, workers = st.sampled_from("abc"), st.integers(0, 2)
policies = st.sampled_from(["ucb", "auto", "greedy", "uniform", {"name": "etc", "pulls": 2}])


@dataclass(eq=False)
class ReferenceAd:
    paused: bool = False
    cap: int | None = None
    served: int = 0
    epoch: object = None  # changes with a reset

    def reset_counts(self):
        self.epoch, self.impressions, self.rewards = object(), 0, {}
        return self


def test_service_matches_reference_model(redis_server):
    class ServiceStateMachine(RuleBasedStateMachine):
        decisions = Bundle("decisions")

        def __init__(self):
            super().__init__()
            self.name = worker_pool.create_placement("ab")
            self.url = f"/placements/{self.name}"
            self.ads = {ad_id: ReferenceAd().reset_counts() for ad_id in "ab"}

        @rule(target=decisions, worker=workers, lose_reply=st.booleans())
        def choose_ad(self, worker, lose_reply):
            proxy.replies_to_drop = lose_reply
            response = (
                worker_pool.clients[worker].get("/choose", params={"placement": self.name}).json()
            )
            eligible_ids = {
                ad_id
                for ad_id, ad in self.ads.items()
                if not ad.paused and ad.served < (ad.cap or 99)
            }
            assert response["ad_id"] in (eligible_ids or {None})
            if not eligible_ids:
                return None
            ad = self.ads[response["ad_id"]]
            ad.impressions, ad.served = ad.impressions + 1, ad.served + 1
            return response["decision_id"], ad, ad.epoch

        @rule(
            decision=decisions.filter(bool),
            worker=workers,
            reward=st.sampled_from([0, 0.5, 1]),
            lose_reply=st.booleans(),
        )
        def send_feedback(self, decision, worker, reward, lose_reply):
            decision_id, ad, epoch = decision
            proxy.replies_to_drop = lose_reply
            body = {"decision_id": decision_id, "reward": reward}
            response = worker_pool.clients[worker].post("/feedback", json=body)
            if ad not in self.ads.values() or ad.epoch is not epoch:
                assert response.status_code == 410
            elif not reward:
                assert response.json() == {"status": "ignored"}
            elif decision_id in ad.rewards:
                assert response.json() == {"status": "duplicate"}
            else:
                assert response.json() == {"status": "recorded"}
                ad.rewards[decision_id] = reward

        @rule(ad_id=ad_ids, paused=st.booleans(), cap=st.none() | st.integers(1, 3))
        def edit_ad(self, ad_id, paused, cap):
            body = {"paused": paused, "max_impressions": cap}
            worker_pool.http.put(f"{self.url}/ads/{ad_id}", json=body).raise_for_status()
            ad = self.ads.setdefault(ad_id, ReferenceAd().reset_counts())
            ad.paused, ad.cap = paused, cap

        @rule(policy=policies)
        def switch_policy(self, policy):
            worker_pool.http.patch(self.url, json={"policy": policy}).raise_for_status()

        @rule(ad_id=ad_ids)
        def delete_ad(self, ad_id):
            expected = 200 if self.ads.pop(ad_id, None) else 404
            assert worker_pool.http.delete(f"{self.url}/ads/{ad_id}").status_code == expected

        @rule(purge=st.booleans())
        def reset_placement(self, purge):
            worker_pool.http.post(f"{self.url}/reset", params={"purge": purge}).raise_for_status()
            for ad in self.ads.values():
                ad.reset_counts()

        @rule(purge=st.booleans())
        def recreate_placement(self, purge):
            worker_pool.http.delete(self.url, params={"purge": purge}).raise_for_status()
            worker_pool.http.put(self.url, json={"ads": {"a": {}}}).raise_for_status()
            self.ads = {"a": ReferenceAd().reset_counts()}

        @invariant()
        def check_stats(self):
            actual_ads = worker_pool.get_stats(self.name)["ads"]
            assert {
                ad["ad_id"]: (ad["impressions"], ad["clicks"], ad["reward"]) for ad in actual_ads
            } == {
                ad_id: (ad.impressions, len(ad.rewards), sum(ad.rewards.values()))
                for ad_id, ad in self.ads.items()
            }

    with LossyProxy(redis_server.port) as proxy, WorkerPool(proxy.url, size=3) as worker_pool:
        test_settings = settings(
            max_examples=40, stateful_step_count=40, deadline=None, derandomize=True
        )
        run_state_machine_as_test(ServiceStateMachine, settings=test_settings)
    assert proxy.dropped_reply_count > 20
