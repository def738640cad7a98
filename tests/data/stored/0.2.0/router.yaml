state: {folder: state}
pools:
  - model: smol
    aliases: [prod]
    arms:
      - {name: canary, share: 0.05, endpoints: []}
    endpoints:
      - {name: a, url: "http://127.0.0.1:1"}
      - {name: b, url: "http://127.0.0.1:2"}
  - model: other
    endpoints: []
