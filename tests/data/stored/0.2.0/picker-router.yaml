extproc:
  listen: 0.0.0.0:9002
  tls: {cert: tls.crt, key: tls.key, client_ca: ca.crt}
  max_streams: 4096
  max_lease: 2m
tenants:
  secret: [sample-secret]
  gateway:
    networks: [10.0.0.0/8]
    objectives: {interactive: 10, batch: -10}
pools:
  - endpoints:
      - url: http://smol:8000
        discover: {inference_pool: smol, namespace: serving, kubeconfig: kubeconfig}
