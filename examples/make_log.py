"""Write a seeded log of five uniformly served ads: python examples/make_log.py FILE"""

import sys
from pathlib import Path

import numpy as np

TRUE_CTRS = {"spring-sale": 0.05, "new-in": 0.03, "free-post": 0.025, "gifts": 0.02, "app": 0.01}
ROW_COUNT = 200_000
DURATION_S = 7 * 86_400

rng = np.random.default_rng(1)
ad_indices = rng.integers(len(TRUE_CTRS), size=ROW_COUNT)
ads = np.array(list(TRUE_CTRS))[ad_indices]
clicks = rng.random(ROW_COUNT) < np.array(list(TRUE_CTRS.values()))[ad_indices]
times = np.datetime64("2026-03-01T00:00:00") + np.sort(rng.integers(DURATION_S, size=ROW_COUNT))

path = Path(sys.argv[1] if len(sys.argv) > 1 else "sample-log.csv")
path.parent.mkdir(parents=True, exist_ok=True)
rows = zip(times.astype(str), ads, clicks.astype(int), strict=True)
lines = (f"{time}Z,{ad},{1 / len(TRUE_CTRS)},{reward}\n" for time, ad, reward in rows)
path.write_text("time,ad,probability,reward\n" + "".join(lines))
true_ctrs = ", ".join(f"{ad} {ctr:.1%}" for ad, ctr in TRUE_CTRS.items())
print(f"Wrote {ROW_COUNT:,} rows to {path}. The true CTRs: {true_ctrs}.")
