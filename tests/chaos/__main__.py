"""`python -m tests.chaos`: exits with status 1 if an invariant is violated."""

import argparse
import random
import sys
from collections import Counter

from tests.chaos.faults import SETUPS
from tests.chaos.guards import GUARDS
from tests.chaos.harness import run_faults

parser = argparse.ArgumentParser("python -m tests.chaos", description="Inject faults under load.")
parser.add_argument("--faults", type=int, default=100, help="divided among the setups")
parser.add_argument("--seed", type=int, default=1, help="determines the faults, not their timing")
parser.add_argument("--setup", action="append", choices=SETUPS, help="if omitted, all")
parser.add_argument("--without", choices=GUARDS, help="remove a guard, so that the audit fails")
options = parser.parse_args()

rng = random.Random(options.seed)
setups = options.setup or list(SETUPS)
totals = Counter()
for setup_index, setup in enumerate(setups):
    fault_count = len(range(setup_index, options.faults, len(setups)))
    faults = []
    while len(faults) < fault_count:  # every kind occurs before any repeats
        faults += rng.sample(SETUPS[setup].faults, len(SETUPS[setup].faults))
    ledger = run_faults(setup, faults[:fault_count], options.seed, options.without)
    if violations := ledger.violations:
        sys.exit("\n".join([f"FAILED with {len(violations)} violations:", *violations[:10]]))
    print(
        f"{setup}: the slowest 503 took {ledger.max_503_latency_s:.2f} s; "
        f"{ledger.invoiced_micros:,} micros were invoiced exactly; "
        f"{len(ledger.completed_campaigns)} campaigns met their limits"
    )
    totals += ledger.totals
print(
    f"{options.faults} faults: {totals['decisions']:,} decisions and {totals['clicks']:,} clicks "
    f"were acknowledged, and {totals['caps reached']} caps reached. Nothing was lost or counted "
    f"twice, and no cap was exceeded. The only error status was 503 ({totals['503']:,} responses); "
    f"{totals['connection errors']:,} requests had a connection error."
)
