import argparse
import sys

import uvloop

from benchmarks import soak
from benchmarks.soak import chaos, overload, relay, rolling, silent, stalls

SOAKS = {
    "chaos": chaos.run,
    "overload": overload.run,
    "relay": relay.run,
    "rolling": rolling.run,
    "silent": silent.run,
    "stalls": stalls.run,
}

parser = argparse.ArgumentParser(description=soak.__doc__)
parser.add_argument("soak", choices=SOAKS)
sys.exit(0 if uvloop.run(SOAKS[parser.parse_args().soak]()) else 1)
