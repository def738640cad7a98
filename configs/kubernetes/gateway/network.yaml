# Written from the Helm chart by scripts/kubernetes/manifests.py.
# What these do not allow is closed, and that includes each port that the engine opens.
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
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports: [{port: 8081}]
---
# The picker's answers hold the engines' API keys and the sidecars' peer token, so only the gateway may ask it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway-reaches-pickers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:  # the pods of your Gateway
            matchLabels: {gateway.networking.k8s.io/gateway-name: "inference"}
      ports: [{port: 9002}]
---
# Requests go from the gateway to the pod that the picker names.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway-reaches-sidecars
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:  # the pods of your Gateway
            matchLabels: {gateway.networking.k8s.io/gateway-name: "inference"}
      ports: [{port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pickers-reach-sidecars
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
      ports: [{port: 8080}, {port: 8081}]
