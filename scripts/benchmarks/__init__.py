"""The benchmarks behind scripts/bench. docs/results.md has the figures.

All of a router's processes are pinned to one core, and the clients and 8 stubs are one process on another. For each
benchmark the routers start afresh and are warmed with every chat. They then take turns in short heats, four to a
round, and a different one goes first in each. None logs a line for each request.

- CPU time is that of all threads and processes, as the mean of the heats. A ratio is the median of those within a
  heat.
- Added latency is a percentile with one request in flight, less that of a direct connection to a stub.
- 200 chats of random English words are in rotation, and each request ends with a new message of 200 characters. A
  stub sends a stream's next event only when the client has the one before, so each reaches the router in a read of
  its own.
- A router gets no figures unless every request reaches a stub once and unchanged, and every reply comes back byte for
  byte. At least 90% of our predictions must be exact, and fallbacks and unanswered probes must stay within 2%.
- A front and its sidecar share the one core, and so do a picker and its Envoy.
- Dynamo differs: it does log each request, and it exchanges tokens with the stubs. dynamo/ has its own checks.

`--profile` needs the right to trace another process. Time in compiled code counts towards the Python function that
called it, so the event loop's own reads and writes show as `run`.
"""
