pools:
  - endpoints: [{url: "http://127.0.0.1:1"}]
    time_slices: {length: 1h, washout: 2m}
    arms:
      - {name: patient, policy: {preset: default, max_hold: 2m}}
    shadow: {preset: least-load}
