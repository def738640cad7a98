# Two lockstep replicas of four ranks each.
replicas: 2
ranks: 4
lockstep: true
