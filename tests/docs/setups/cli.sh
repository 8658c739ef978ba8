# shellcheck shell=bash
# The two jobs that the page lists. The fake GPU's memory takes none of the host's until it is written to.
printf '#!/bin/sh\nexec python train.py --gib 31 --stay\n' >simulate
chmod +x simulate
gpupoolctl run --reserve 50GiB -- ./simulate &
until [[ $(gpupoolctl clients) == *'31 GiB'* ]]; do kill -0 $!; done
gpupoolctl run --reserve 40GiB --label train -- python train.py &
until [[ $(gpupoolctl clients) == *queued* ]]; do kill -0 $!; done
