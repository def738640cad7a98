# See docs/guides/kubernetes.md.

# Begins each object's name, and keeps the releases of one namespace apart. Unset, it is the release's name.
# With "", objects have the bare names of the plain manifests, and the namespace can hold only one release.
instance: null

model: Qwen/Qwen3-30B-A3B
tokenizer: ""  # the model's
drainSeconds: 300  # how long a router that stops goes on with its streams
ipv6: false  # the routers listen on IPv6 too, which they must if that is the pods' first address

image:
  repository: adp-router  # where you have pushed it
  tag: 0.2.0
imagePullSecrets: []  # such as [{name: registry}]

# The names of Secrets that you create.
secrets:
  tokens: tokens  # with the keys peer, read and admin
  hub: hub  # with the key token; only a gated model needs it

# The router as a proxy, with a Service for clients.
front:
  enabled: true
  replicas: 2
  service: {type: ClusterIP, port: 80}
  config: {}  # merged into the router's configuration, such as {tenants: ...}
  pool: {}  # merged into its pool, such as {policy: throughput}
  env: []  # more variables, for ${NAME} in those two
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 3Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The router as a gateway's endpoint picker, with an InferencePool. Its keys are the front's.
picker:
  enabled: false
  replicas: 2
  tlsSecret: ""  # a Secret of the type kubernetes.io/tls; without one, the picker speaks plain text
  config: {}
  pool: {}
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 3Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The Gateway that asks the picker. You create it.
gateway:
  name: inference
  namespace: ""  # the release's
  route: true  # an HTTPRoute from its /v1 to the InferencePool
  peers: []  # where its traffic comes from, as a NetworkPolicy's `from`; by default the pods labelled with its name

# vLLM, with the router as its sidecar.
replica:
  enabled: true
  replicas: 2
  ranks: 4  # --data-parallel-size
  lockstep: null  # unset, the routers find it out
  engine:
    image: {repository: vllm/vllm-openai, tag: v0.32.0}
    args: [--enable-expert-parallel]  # a dense model needs []; the chart adds the flags that the sidecar relies on
    env: []
    gpuResource: nvidia.com/gpu  # one for each rank, unless resources.limits gives the number; "" for none
    resources:
      requests: {cpu: "8", memory: 64Gi}
    cacheVolume: {}  # for the model's files, such as {persistentVolumeClaim: {claimName: models}}
  sidecar:
    config: {}
    pool: {}
    env: []
    resources:
      requests: {cpu: "1", memory: 1Gi}
      limits: {memory: 3Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Pods of your own in the release's namespace, for when replica.enabled is false.
engines:
  labels: {}  # such as {app: vllm}
  ports: [8000]  # several, one for each rank, only for the picker
  endpoint: {}  # the keys of their entry in the router's configuration, such as {engine: sglang}

networkPolicy:
  enabled: true
  monitoringNamespace: monitoring  # its pods reach the admin ports
