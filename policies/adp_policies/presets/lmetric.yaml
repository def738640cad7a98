# LMetric (arXiv 2603.15202): the prefill still to do, times the size of the batch.
costs:
  prefill_times_batch: {weight: 1}
picker:
  lowest: {ties: [active_requests, rotation]}
