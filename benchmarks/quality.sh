#!/usr/bin/env bash
# The quality figures of docs/benchmarks.md. Usage: benchmarks/quality.sh moby_dick.txt
set -euo pipefail
data=$1
sweep() { echo "## $*"; python -m minigpt eval sweep --data "$data" --out runs/quality "$@" 2>/dev/null; }

while_decoding=(streaming snapkv h2o tova expected keynorm keydiff rkv)
all=("${while_decoding[@]}" snapkv,allocation={adaptive,pyramid} kvzip quest radar)
sweep --budgets 86 --baseline random --tasks kl needle --caches "${all[@]}"
sweep --budgets 86 --baseline random --tasks decode --caches "${while_decoding[@]}"
sweep --budgets 86 --baseline random --tasks needle --question before --caches "${all[@]}"
sweep --budgets 86 --baseline centred,kv_bits=4 --tasks kl --caches {centred,token,kivi,turbo},kv_bits=4 centred,kv_bits=8
sweep --budgets 86 --baseline centred,kv_bits=2 --tasks kl --caches {centred,token,kivi,turbo},kv_bits=2
sweep --budgets 128 --tasks needle --caches expected snapkv,allocation=adaptive
sweep --budgets 256 --tasks perplexity kl --length 2048 --samples 3 --caches streaming window \
    full,prefill=criti,prefill_budget=512 full,prefill=criti,prefill_budget=512,prefill_ablation=random
sweep  # last, so that the picture in runs/quality is the default sweep's

python "$(dirname "$0")/outliers.py" "$data"
