# What these do not allow is closed, and that includes each other port that the engine opens.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clients-reach-fronts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fronts-reach-sidecars
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
      ports: [{port: 8080}, {port: 8081}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: monitoring-reaches-admin
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8081}]
---
# The side channel has no authentication, and tells where a rank's cache lies in memory.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: decodes-reach-side-channels
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, llm-d.ai/role: prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: adp-router, llm-d.ai/role: decode}
      ports: [{port: 5700, endPort: 5703}]  # one for each rank
---
# For the blocks themselves, where UCX moves them by TCP. Either side may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines-exchange-blocks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
      ports: [{port: 20000, endPort: 20999}]
