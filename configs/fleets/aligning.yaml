# An engine that aligns prefills by itself: it delays them by up to 50 steps, until every rank has one.
lockstep: true
align_steps: 50
