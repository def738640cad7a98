# 128 replicas of two ranks: more endpoints than a request probes.
replicas: 128
ranks: 2
max_probes: 32
