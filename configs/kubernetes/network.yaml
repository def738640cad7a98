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
