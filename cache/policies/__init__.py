"""The cache methods, one in each file. A method's file is imported when it is first needed.

To add one under a short name, put its file here and add it to the table below. Each of its fields that has a docstring
becomes a flag.
"""

from typing import Literal

Allocation = Literal["uniform", "pyramid", "adaptive", "global"]
Evict = Literal["once", "turns", "always"]

# What `--cache` and `model.new_cache` call each method, and where its class is.
POLICIES = {
    "full": "minigpt.cache.policy:Full",
    "window": "minigpt.cache.policies.streaming:Window",
    "streaming": "minigpt.cache.policies.streaming:Streaming",
    "snapkv": "minigpt.cache.policies.snapkv:SnapKV",
    "h2o": "minigpt.cache.policies.h2o:H2O",
    "tova": "minigpt.cache.policies.tova:TOVA",
    "keynorm": "minigpt.cache.policies.keynorm:KeyNorm",
    "keydiff": "minigpt.cache.policies.keydiff:KeyDiff",
    "rkv": "minigpt.cache.policies.rkv:RKV",
    "expected": "minigpt.cache.policies.expected:ExpectedAttention",
    "kvzip": "minigpt.cache.policies.kvzip:KVzip",
    "random": "minigpt.cache.policies.chance:Random",
    "quest": "minigpt.cache.policies.quest:Quest",
    "radar": "minigpt.cache.policies.radar:Radar",
    "landmark": "minigpt.cache.policies.landmark:Landmark",
}

# The methods of `--prefill`. Each of these wraps the cache's policy, and its options begin with prefill_.
PREFILLS = {"criti": "minigpt.cache.policies.criti:CritiPrefill"}
